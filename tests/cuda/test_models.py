"""Whole steps, compiled as a user without a GPU would compile them."""

import numpy as np
import pytest
from offloading_cases import HOST, OFFLOAD, layer, scanned

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import NamedSharding, P, lax, nn
from mini_jax.experimental import topologies

MIB = 2**20


def struct(mesh, *shape, dtype="float32", spec=(), kind=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec), memory_kind=kind))


def descent(loss):
    def step(weights, *batch):
        return jax.tree.map(lambda w, g: w - 0.01 * g, weights, jax.grad(loss)(weights, *batch))

    return jax.jit(step, donate_argnums=0)


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(nn.log_softmax(logits.astype("float32")), labels[..., None], -1).mean()


@pytest.fixture
def one(h100s):
    return jax.sharding.Mesh(h100s.devices[:1], "x")


@pytest.fixture
def eight(h100s):
    return topologies.make_mesh(h100s, (2, 4), ("data", "model"))


def test_a_transformer_on_eight_gpus(eight):
    def loss(w, tokens):
        x = w["embed"][tokens]
        q, k, v = jnp.unstack(jnp.einsum("btd,dchk->cbthk", nn.standardize(x), w["qkv"]))
        x += jnp.einsum("bthk,hkd->btd", nn.dot_product_attention(q, k, v, is_causal=True), w["out"])
        x += nn.gelu(x @ w["up"]) @ w["down"] * np.ones(256, jnp.bfloat16)
        return cross_entropy(x @ w["embed"].T, tokens)

    layouts = {
        "embed": ((1024, 256), ()),
        "qkv": ((256, 3, 4, 64), (None, None, "model")),
        "out": ((4, 64, 256), ("model",)),
        "up": ((256, 1024), (None, "model")),
        "down": ((1024, 256), ("model",)),
    }
    weights = {name: struct(eight, *shape, dtype="bfloat16", spec=spec) for name, (shape, spec) in layouts.items()}
    step = descent(loss).lower(weights, struct(eight, 8, 128, dtype="int32", spec=["data"])).compile()
    memory = step.memory_analysis()
    assert memory.alias_size_in_bytes == sum(2 * np.prod(w.sharding.shard_shape(w.shape)) for w in weights.values())
    assert 0 < memory.temp_size_in_bytes < 16 * MIB and "all-reduce" in step.as_text()
    assert step.output_shardings["up"].spec == P(None, "model")


def test_a_convolutional_network(one):
    def loss(w, x, labels):
        x = nn.relu(lax.conv_general_dilated(x, w[0], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")))
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return cross_entropy(x.reshape(len(x), -1) @ w[1], labels)

    weights, images = [struct(one, 3, 3, 3, 16), struct(one, 1024, 10)], struct(one, 32, 16, 16, 3)
    text = descent(loss).lower(weights, images, struct(one, 32, dtype="int32")).compile().as_text()
    assert "cudnn$conv" in text and " while(" not in text and "f64" not in text


def test_a_language_models_head_keeps_two_arrays_of_logits(one):
    gradient = jax.jit(jax.value_and_grad(lambda w, x, labels: cross_entropy(x @ w.T, labels), (0, 1)))
    args = struct(one, 8192, 512), struct(one, 8, 256, 512), struct(one, 8, 256, dtype="int32")
    step = gradient.lower(*args).compile()
    assert step.memory_analysis().temp_size_in_bytes < 2.1 * 64 * MIB


def test_offloaded_activations_and_streamed_weights(eight):
    def compiled(policy, kind):
        w, x = struct(eight, 16, 512, 512, spec=(None, "model"), kind=kind), struct(eight, 8192, 512, spec=["data"])
        gradient = jax.grad(lambda w, x: scanned(jax.checkpoint(layer, policy=policy), x, w).sum())
        return jax.jit(gradient, out_shardings=w.sharding).lower(w, x).compile()

    kept, offloaded = compiled(jax.checkpoint_policies.save_only_these_names("h"), None), compiled(OFFLOAD, HOST)
    before, after = kept.memory_analysis(), offloaded.memory_analysis()
    assert after.host_argument_size_in_bytes == after.host_output_size_in_bytes == 4 * MIB
    assert before.temp_size_in_bytes - after.temp_size_in_bytes > 0.7 * after.host_temp_size_in_bytes >= 16 * MIB
    assert "HostExecute" not in offloaded.as_text()


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_only_devices_exchange_blocks(h100s, axis_type):
    mesh = jax.make_mesh((8,), ("x",), (axis_type,), devices=h100s.devices)
    x, columns = struct(mesh, 64, 64, spec=["x"], kind=HOST), NamedSharding(mesh, P(None, "x"), memory_kind=HOST)
    assert "HostExecute" not in jax.jit(lambda x: x, out_shardings=columns).lower(x).compile().as_text()


def test_sampling_and_sorting_under_a_mesh_of_several_hosts():
    mesh = topologies.make_mesh(topologies.get_topology_desc("H100:2x2"), (4,), ("x",))
    with jax.set_mesh(mesh):
        key = jax.random.key(0)  # It is computed on the CPU.
        draw = jax.jit(lambda x: jnp.sort(x + jax.random.normal(key, x.shape)), in_shardings=P("x"))
        step = draw.lower(jax.ShapeDtypeStruct((4, 2**16), "float32")).compile()
    assert step.memory_analysis().output_size_in_bytes == 2**18


def test_nothing_runs(eight):
    rows, x = NamedSharding(eight, P("data")), np.ones(8, "float32")
    sine = jax.jit(jnp.sin, in_shardings=rows)
    for attempt in (sine, sine.lower(x).compile(), lambda x: jax.device_put(x, rows)):
        with pytest.raises(RuntimeError, match=r"H100.*only described"):
            attempt(x)
