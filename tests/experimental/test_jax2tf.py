"""jax2tf against the real TensorFlow. `make test-tensorflow` runs these; without TensorFlow they are skipped."""

import warnings

import numpy as np
import pytest
from support import assert_close, data, run_python

import mini_jax as jax
from mini_jax import export, lax
from mini_jax import numpy as jnp

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    tf = pytest.importorskip("tensorflow")
    from mini_jax.experimental import jax2tf

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
X, W = data(3, 4), data(4, 2)
MODES = {"eager": lambda f: f, "graph": tf.function, "compiled": lambda f: tf.function(f, jit_compile=True)}


def gradient(fun):
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fun(x)
        return tape.gradient(y, x)

    return slope


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_values_and_two_derivatives(mode):
    def model(batch, *, scale):
        return {"y": jnp.sin(batch["x"]) * scale, "best": batch["x"].argmax(1) + batch["n"]}

    converted = jax2tf.convert(model)

    def sine(x):
        return converted({"x": x, "n": 1}, scale=2.0)["y"]

    x = tf.constant(X)
    assert_close(mode(converted)({"x": x, "n": 1}, scale=2.0), {"best": X.argmax(1) + 1, "y": 2 * np.sin(X)})
    assert_close(mode(gradient(sine))(x), 2 * np.cos(X))
    assert_close(mode(gradient(gradient(sine)))(x), -2 * np.sin(X))


def test_a_saved_model_trains_at_any_batch_size_without_mini_jax(tmp_path):
    converted = jax2tf.convert(
        lambda params, x: jnp.tanh(x[::-1] @ params["w"][0]).sum() / x.shape[0], polymorphic_shapes=[None, "b, _"]
    )
    model = tf.Module()
    model.params = {"w": [tf.Variable(W)]}
    model.loss = tf.function(lambda x: converted(model.params, x), input_signature=[tf.TensorSpec([None, 4])])
    tf.saved_model.save(model, tmp_path, options=tf.saved_model.SaveOptions(experimental_custom_gradients=True))
    code = f"""
        import sys, numpy as np, tensorflow as tf
        model = tf.saved_model.load({str(tmp_path)!r})
        for rows in (1, 5):
            with tf.GradientTape() as tape:
                loss = model.loss(tf.ones([rows, 4]))
            print(float(loss), *tape.gradient(loss, model.params["w"][0]).numpy()[0])
        assert "mini_jax" not in sys.modules and "jaxlib" not in sys.modules
    """
    done, y = run_python(code=code), np.tanh(W.sum(0))
    assert done.returncode == 0, done.stderr
    assert_close(np.array(done.stdout.split(), np.float32), np.tile([y.sum(), *(1 - y**2)], 2))


def test_polymorphic_shapes_are_checked():
    converted = jax2tf.convert(lambda x: x.reshape(2, -1), polymorphic_shapes=jax2tf.PolyShape("2*b", ...))
    assert tf.function(converted).get_concrete_function(tf.TensorSpec([6, 3])).output_shapes == (2, 9)
    with pytest.raises(ValueError, match="whole number"):
        converted(X)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"must be float32\[2\*b,4\]"):
        tf.function(jax2tf.convert(jnp.sin, polymorphic_shapes="2*b, _"), input_signature=[tf.TensorSpec([None, 4])])(X)
    with pytest.raises(ValueError, match="must name axis 0"):
        tf.function(jax2tf.convert(jnp.sin)).get_concrete_function(tf.TensorSpec([None]))
    spec, text = jax2tf.eval_polymorphic_shape(jnp.ravel, polymorphic_shapes="a, _")(X)
    assert text == str(spec.shape) == "(4*a,)"


def test_dtypes_follow_our_rules():
    assert jax2tf.dtype_of_val(tf.constant(1.0, tf.float64)) == jax2tf.dtype_of_val(1.0) == tf.float32
    assert jax2tf.convert(jnp.multiply)(tf.ones(2, tf.bfloat16), 2.0).dtype == tf.bfloat16
    assert gradient(jax2tf.convert(jnp.sin))(tf.constant(0.0, tf.float64)) == 1
    key = jax.random.key(3)
    assert_close(jax2tf.convert(jax.random.bits)(key), np.asarray(jax.random.bits(key)))
    with jax.enable_x64():
        assert jax2tf.convert(jnp.sin)(1.0).dtype == tf.float64


def test_a_gradient_can_be_refused():
    with pytest.raises(LookupError, match="with_gradient=False"):
        gradient(jax2tf.convert(jnp.sin, with_gradient=False))(tf.constant(X))


@pytest.mark.parametrize("shapes", [None, "b, 4"])
def test_platforms(shapes):
    def converted(*platforms, **options):
        def fun(x):
            return lax.platform_dependent(x[1:], cpu=jnp.sin, default=jnp.cos)

        return jax2tf.convert(fun, polymorphic_shapes=shapes, native_serialization_platforms=platforms, **options)

    assert_close(converted("tpu", "cpu")(X), np.sin(X[1:]))
    with pytest.raises(tf.errors.OpError, match="platform"):
        converted("tpu")(X)
    assert_close(
        converted("tpu", native_serialization_disabled_checks=[jax2tf.DisabledSafetyCheck.platform()])(X), np.cos(X[1:])
    )


def test_linear_algebra_needs_no_lapack():
    a = X.T @ X + np.eye(4, dtype="f4")
    found = jax2tf.convert(lambda a: (jnp.linalg.eigvalsh(a), jnp.linalg.solve(a, W), jnp.linalg.cholesky(a)))(a)
    assert_close(found, (np.linalg.eigvalsh(a), np.linalg.solve(a, W), np.linalg.cholesky(a)), 1e-4)
    assert_close(gradient(jax2tf.convert(lambda a: jnp.linalg.slogdet(a)[1]))(tf.constant(a)), np.linalg.inv(a), 1e-4)
    assert_close(jax2tf.convert(jnp.linalg.inv, polymorphic_shapes="b, _, _")(a[None]), np.linalg.inv(a[None]), 1e-4)


@pytest.mark.parametrize("stage", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_call_tf(stage):
    weights, offset = tf.Variable(W), tf.constant(data(200), tf.float32)
    fun = jax2tf.call_tf(lambda x, n: {"y": tf.math.erf(x @ weights) + offset[n], "i": tf.argmax(x, 1)})

    def ours(x, n):
        return {"y": lax.erf(x @ W) + jnp.asarray(data(200))[n], "i": x.argmax(1)}

    uses = [
        lambda f: f(X, 2),
        lambda f: jax.vmap(f, (None, 0))(X, jnp.arange(2)),
        lambda f: jax.grad(lambda x: f(x, 2)["y"].sum())(X),
        lambda f: jax.grad(lambda x: jax.grad(lambda x: f(x, 2)["y"].sum())(x).sum())(X),
    ]
    for use in uses:
        assert_close(use(stage(fun)), use(ours), 1e-4)
    assert stage(fun)(X, 2)["i"].dtype == np.int32


def test_complex_gradients_keep_each_side_s_convention():
    z = data(3, dtype="complex64")
    want = jax.grad(lambda z: (z * z * 1j).real.sum())(z)
    assert_close(jax.grad(lambda z: (jax2tf.call_tf(lambda z: z * z)(z) * 1j).real.sum())(z), np.asarray(want))
    converted = jax2tf.convert(lambda z: z * z)
    assert_close(gradient(lambda z: tf.math.real(converted(z) * 1j))(tf.constant(z)), np.conj(want))


def test_what_tensorflow_cannot_compile_runs_only_eagerly():
    counter = tf.Variable(0.0)
    cases = {
        "cannot compile": lambda x: tf.strings.length(tf.strings.as_string(x)),
        "assigns to a variable": lambda x: counter.assign_add(tf.reduce_sum(x)),
        "output_shape_dtype": lambda x: x[x > 0],
    }
    for complaint, fun in cases.items():
        assert isinstance(jax2tf.call_tf(fun)(X), jax.Array)
        with pytest.raises(ValueError, match=complaint):
            jax.jit(jax2tf.call_tf(fun))(X)
    assert_close(counter.numpy(), X.sum())
    with pytest.raises(ValueError, match="returns"):
        jax2tf.call_tf(tf.sin, output_shape_dtype=jax.ShapeDtypeStruct((2,), np.float32))(X)


def test_round_trips():
    there_and_back = jax2tf.call_tf(jax2tf.convert(jnp.sin))
    assert_close(jax.jit(jax.grad(lambda x: there_and_back(x).sum()))(X), np.cos(X))
    assert_close(gradient(jax2tf.convert(jax2tf.call_tf(tf.sin)))(tf.constant(X)), np.cos(X))
    assert_close(export.deserialize(export.export(jax.jit(jax2tf.call_tf(tf.sin)))(X).serialize()).call(X), np.sin(X))
