import threading

import pytest
from support import run_python

import mini_jax as jax
import mini_jax.numpy as jnp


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


@pytest.mark.parametrize(("text", "printed"), [("1", "True"), (" Yes ", "True"), ("off", "False"), ("", "False")])
def test_environment_variables(text, printed):
    done = run_python(code="import mini_jax; print(mini_jax.config.jax_enable_x64)", JAX_ENABLE_X64=text)
    assert done.stdout.split() == [printed]


def test_a_bad_environment_variable_names_itself():
    assert "JAX_ENABLE_X64 cannot be 'maybe'" in run_python(code="import mini_jax", JAX_ENABLE_X64="maybe").stderr


def test_absl_flags(tmp_path):
    script = tmp_path / "main.py"
    script.write_text(
        "import mini_jax as jax\nfrom absl import app\njax.config.parse_flags_with_absl()\n"
        "app.run(lambda rest: print(jax.numpy.ones(1).dtype, jax.device_count(), rest[1:]))"
    )
    assert run_python(script, "--jax_enable_x64", "--jax_num_cpu_devices=3", "file").stdout == "float64 3 ['file']\n"
