"""Bad input raises JAX's class, and names the user's argument, their line and the way out."""

import re
import traceback

import numpy as np
import pytest
from support import run_python

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import errors, lax
from mini_jax._base import config
from mini_jax._base.context import state

V = np.ones(3, "f4")


def leak(transform):
    kept = []
    transform(lambda x: kept.append(jnp.sin(x)) or x.sum())(V)
    return kept[0]


def deleted():
    x = jnp.ones(3)
    x.delete()
    return x


MISTAKES = {
    "shapes": (lambda: jnp.ones(3) + jnp.ones(4), TypeError, r"\(3,\) and \(4,\)"),
    "ranks": (lambda: jnp.ones((2, 3)) + jnp.ones(4), ValueError, r"\(2, 3\) and \(4,\)"),
    "product": (lambda: jnp.ones((2, 3)) @ jnp.ones((2, 3)), TypeError, r"2, ?3"),
    "dtypes": (lambda: lax.add(V, V.astype(int)), TypeError, r"float32\[3\] and int32\[3\].*astype"),
    "list": (lambda: jnp.sin([1, 2]), TypeError, "jnp.asarray"),
    "if": (
        lambda: jax.jit(lambda p, q: 1 if p["a"] > 0 else q)({"a": 1}, 2),
        errors.TracerBoolConversionError,
        r"argument p\['a'\] of jit.*static_argnames.*lax.cond",
    ),
    "if under vmap": (
        lambda: jax.vmap(lambda x: 1 if x else 0)(V),
        errors.TracerBoolConversionError,
        "3 values at once",
    ),
    "if on a constant": (
        lambda: jax.jit(lambda: 1 if jnp.ones(2).sum() else 0)(),
        errors.TracerBoolConversionError,
        "ensure_compile_time_eval",
    ),
    "range": (lambda: jax.jit(lambda n: range(n))(3), errors.TracerIntegerConversionError, "argument n.*fori_loop"),
    "numpy": (lambda: jax.jit(lambda x: np.sin(x))(V), errors.TracerArrayConversionError, "argument x.*jnp function"),
    "float": (lambda: jax.grad(lambda x: float(x))(1.0), errors.ConcretizationTypeError, "stop_gradient"),
    "shape": (lambda: jax.jit(lambda n: jnp.zeros(n))(3), TypeError, "argument n.*static_argnames"),
    "escaped jit": (
        lambda: leak(jax.jit) + 1,
        errors.UnexpectedTracerError,
        r"jit\(<lambda>\).*made at .*test_errors.py.*Return it",
    ),
    "escaped grad": (lambda: jax.jit(jnp.sin)(leak(jax.grad)), errors.UnexpectedTracerError, r"grad\(<lambda>\)"),
    "escaped vmap": (lambda: jax.jit(lambda: leak(jax.vmap))(), errors.UnexpectedTracerError, r"vmap\(<lambda>\)"),
    "grad of a vector": (lambda: jax.grad(jnp.sin)(V), TypeError, r"float32\[3\].*\.sum\(\)"),
    "grad of a pair": (lambda: jax.grad(lambda x: (x, x))(1.0), TypeError, "has_aux"),
    "grad of integers": (lambda: jax.grad(lambda p: 1.0)({"n": 1}), TypeError, r"p\['n'\] is int32.*allow_int"),
    "grad to integers": (lambda: jax.grad(lambda x: x.astype(int))(1.0), TypeError, "floating-point result"),
    "argnums": (lambda: jax.grad(lambda x, y: x, 1)(1.0, y=2.0), TypeError, "by position"),
    "tangent": (lambda: jax.jvp(jnp.sin, (V,), (V[:2],)), ValueError, r"float32\[2\], but must be float32\[3\]"),
    "string": (lambda: jax.jit(lambda x, mode: x)(1, "fast"), TypeError, "argument mode.*static_argnames"),
    "string array": (lambda: jax.jit(lambda x: x)(np.array(["a"])), TypeError, "argument x has dtype"),
    "string result": (lambda: jax.jit(lambda: {"a": "b"})(), TypeError, r"result\['a'\]"),
    "huge integer": (lambda: jax.jit(lambda n: n)(2**40), OverflowError, "argument n.*x64"),
    "unhashable": (
        lambda: jax.jit(lambda sizes: 1, static_argnums=0)([1]),
        ValueError,
        "static argument sizes is an unhashable list.*tuple",
    ),
    "in_axes count": (lambda: jax.vmap(lambda x, y: x, (0,))(V, V), ValueError, "1 entries.*2 positional"),
    "in_axes tree": (lambda: jax.vmap(lambda p: p, ({"b": 0},))({"a": V}), ValueError, r"keys \['b'\].*keys \['a'\]"),
    "in_axes rank": (lambda: jax.vmap(lambda x, y: x)(V, 1.0), ValueError, "axis 0 of y.*None in in_axes"),
    "in_axes sizes": (lambda: jax.vmap(lambda x, y: x)(V, V[:2]), ValueError, "3 for axis 0 of x.*2 for axis 0 of y"),
    "out_axes": (lambda: jax.vmap(jnp.sin, out_axes=None)(V), ValueError, "differs across the batch"),
    "axis name": (lambda: jax.vmap(lambda x: lax.psum(x, "j"), axis_name="i")(V), NameError, "'j'.*'i'"),
    "deleted": (lambda: deleted() + 1, RuntimeError, "deleted.*donate_argnums"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(name):
    mistake, error, message = MISTAKES[name]
    with pytest.raises(error, match=f"(?s){message}") as caught:
        mistake()
    assert re.search(rf"At {re.escape(__file__)}:{mistake.__code__.co_firstlineno}\b", str(caught.value))
    assert state.trace is state.eager and state.axes == ()


def fails_in_the_middle(x):
    return jax.vmap(lambda row: row.reshape(7))(x)


@pytest.mark.parametrize("mode", ["auto", "off", "tracebackhide", "remove_frames", "quiet_remove_frames"])
def test_tracebacks_show_the_users_frames(mode):
    with config.traceback_filtering(mode), pytest.raises(TypeError) as caught:
        jax.jit(jax.grad(fails_in_the_middle))(V)
    frames = [frame for frame, _ in traceback.walk_tb(caught.value.__traceback__)]
    shown = [frame for frame in frames if not frame.f_locals.get("__tracebackhide__")]
    ours = [frame.f_code.co_name for frame in frames if frame.f_code.co_filename == __file__]
    assert ours[1:] == ["fails_in_the_middle", "<lambda>"]
    assert any(frame.f_code.co_filename != __file__ for frame in shown) == (mode == "off")
    assert (caught.value.__cause__ is not None) == (mode == "remove_frames")


def test_ipython_hides_library_frames(tmp_path):
    done = run_python(
        code="""
        from IPython.core.interactiveshell import InteractiveShell
        InteractiveShell.instance(colors="nocolor").run_cell(
            "import mini_jax as jax\\ndef model(x): return x.reshape(7)\\njax.jit(jax.grad(model))(1.0)")
        """,
        JAX_TRACEBACK_FILTERING=None,
        IPYTHONDIR=tmp_path,
    )
    assert "in model(x)" in done.stdout and "skipping hidden" in done.stdout and "jit.py" not in done.stdout


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap])
def test_checking_leaks_reports_at_once(transform):
    with jax.checking_leaks():
        assert transform(lambda x: jax.nn.relu(x).sum())(V).size
        with pytest.raises(errors.UnexpectedTracerError, match="still referred to"):
            leak(transform)


def test_another_librarys_message_is_left_alone():
    library = {}
    exec(compile("def fail(x): raise ValueError('theirs')", "/other/library.py", "exec"), library)
    jax.extend.source_info_util.register_exclusion("/other/library.py")
    with pytest.raises(ValueError) as caught:
        jax.jit(library["fail"])(1.0)
    assert str(caught.value) == "theirs"
