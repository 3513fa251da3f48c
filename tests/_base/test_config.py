import re
import threading
from pathlib import Path

import pytest
from support import run_python

import mini_jax as jax
import mini_jax.numpy as jnp

pytestmark = pytest.mark.usefixtures("stores_every_executable")


def test_context_managers_nest_decorate_and_stay_in_their_thread():
    seen = []
    with jax.enable_x64():
        thread = threading.Thread(target=lambda: seen.append(jnp.ones(1).dtype))
        thread.start()
        thread.join()
        seen += [jnp.ones(1).dtype, jax.enable_x64(False)(jnp.ones)(1).dtype, jnp.ones(1).dtype]
    assert [*seen, jnp.ones(1).dtype] == ["float32", "float64", "float32", "float64", "float32"]


def test_update():
    jax.config.update("jax_numpy_rank_promotion", "raise")
    try:
        assert jax.config.jax_numpy_rank_promotion == jax.config.values["jax_numpy_rank_promotion"] == "raise"
    finally:
        jax.config.update("jax_numpy_rank_promotion", "allow")


def test_mistakes_name_themselves():
    jax.devices()
    with pytest.raises(AttributeError, match="Did you mean 'jax_enable_x64'"):
        jax.config.update("jax_enable_x46", True)
    with pytest.raises(ValueError, match="jax_numpy_dtype_promotion cannot be 'lax'.*'strict'"):
        jax.config.update("jax_numpy_dtype_promotion", "lax")
    with pytest.raises(RuntimeError, match="before the first array"):
        jax.config.update("jax_num_cpu_devices", 7)
    with pytest.raises(AttributeError, match="config.update"):
        jax.config.jax_enable_x64 = True


SPELLINGS = {
    "JAX_ENABLE_X64": ("1", True),
    "JAX_DISABLE_JIT": (" Yes\r", True),
    "JAX_DEBUG_NANS": ("true", True),
    "JAX_DEBUG_INFS": ("True", True),
    "JAX_LOG_COMPILES": ("ON", True),
    "JAX_EAGER_ON_HOST": ("off", False),
    "JAX_THREEFRY_PARTITIONABLE": ("0", False),
    "JAX_ENABLE_COMPILATION_CACHE": ("False", False),
    "JAX_CPU_ENABLE_ASYNC_DISPATCH": ("", True),
    "JAX_NUMPY_RANK_PROMOTION": ("Raise", "raise"),
    "JAX_DEFAULT_DEVICE": ("CPU", "cpu"),
    "JAX_COMPILATION_CACHE_MAX_SIZE": ("5e9", 5 * 10**9),
    "JAX_RANDOM_SEED_OFFSET": (str(2**60 + 1), 2**60 + 1),
    "JAX_USE_SHARDY_PARTITIONER": ("no", False),
}


def test_environment_variables():
    code = f"import mini_jax; print([mini_jax.config.read(name.lower()) for name in {list(SPELLINGS)}])"
    others = {"JAX_ENABLE_X46": "1", "JAX_PLATFORM": "cpu", "JAX_VERSION": "1", "JAX_COORDINATOR_PORT": "1"}
    done = run_python(code=code, **{name: text for name, (text, _) in SPELLINGS.items()}, **others)
    assert done.stdout.strip() == str([value for _, value in SPELLINGS.values()]), done.stderr
    assert sorted(re.findall(r"variable (\w+) has no effect. Did you mean (\w+)", done.stderr)) == [
        ("JAX_ENABLE_X46", "JAX_ENABLE_X64"),
        ("JAX_PLATFORM", "JAX_PLATFORMS"),
    ]


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("jax_compilation_cache_max_size", "1GB", "a whole number"),
        ("jax_compilation_cache_max_size", 1.5, "a whole number"),
        ("jax_persistent_cache_min_compile_time_secs", "0,5", "a number"),
        ("jax_enable_pgle", "maybe", "true or false"),
        ("jax_cuda_visible_devices", "0", "CUDA_VISIBLE_DEVICES"),
        ("jax_enable_custom_prng", True, "random.key"),
    ],
)
def test_a_bad_value_names_itself_and_changes_nothing(name, value, words):
    before = jax.config.read(name)
    with pytest.raises(ValueError, match=f"{name} cannot be {value!r}.*{words}"):
        jax.config.update(name, value)
    assert jax.config.read(name) == before


def test_every_option_takes_its_own_value_and_is_documented():
    for name, value in jax.config.values.items():
        jax._base.config._options[name].validate(value)
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text(encoding="utf-8")
    assert set(re.findall(r"`(jax_\w+)`", page)) == set(jax.config.values)


def test_a_bad_environment_variable_names_itself():
    assert "JAX_ENABLE_X64 cannot be 'maybe'" in run_python(code="import mini_jax", JAX_ENABLE_X64="maybe").stderr


def test_absl_flags(tmp_path):
    script = tmp_path / "main.py"
    script.write_text(
        "import mini_jax as jax\nfrom absl import app\njax.config.parse_flags_with_absl()\n"
        "app.run(lambda rest: print(jax.numpy.ones(1).dtype, jax.device_count(), rest[1:]))"
    )
    assert run_python(script, "--jax_enable_x64", "--jax_num_cpu_devices=3", "file").stdout == "float64 3 ['file']\n"
