import re
from pathlib import Path

import pytest
from support import run_python

ROOT = Path(__file__).parent.parent


def test_the_digit_classifier_learns():
    done = run_python(ROOT / "examples/digits.py")
    assert float(re.search(r"Test accuracy: ([\d.]+)%", done.stdout)[1]) >= 95, done.stderr


def test_per_example_gradients_match_a_loop():
    done = run_python(ROOT / "examples/per_example_gradients.py")
    assert float(re.search(r"Largest difference from a loop: (\S+)", done.stdout)[1]) < 1e-5, done.stderr


def test_flash_attention_and_its_gradients_match_plain_attention():
    done = run_python(ROOT / "examples/flash_attention.py")
    differences = re.findall(r"largest difference (\S+)", done.stdout)
    assert len(differences) == 4 and all(float(x) < 1e-4 for x in differences), done.stdout + done.stderr


def test_the_custom_primitive_and_its_interpreter():
    done = run_python(ROOT / "examples/custom_primitive.py")
    assert "running_sum: [3. 2. 1.]" in done.stdout and "recovers the input: True" in done.stdout, done.stderr


def test_newtons_method_converges_on_the_sparse_jacobian(tmp_path):
    done = run_python(ROOT / "examples/minimal_surface.py", "--side", 12, "--plot", tmp_path / "film.svg")
    residuals = list(map(float, re.findall(r"residual (\S+)", done.stdout)))
    assert len(residuals) < 12 and residuals[-1] < 1e-10 and (tmp_path / "film.svg").stat().st_size, done.stderr
    assert float(re.search(r"Scherk's surface: (\S+)", done.stdout)[1]) < 0.01


def test_the_sharded_transformer_learns_alike_on_one_device_and_in_two_processes():
    losses = []
    for layout in (["--data", 1, "--model", 1], ["--processes", 2]):
        done = run_python(ROOT / "examples/sharded_transformer.py", "--steps", 20, *layout)
        losses.append(list(map(float, re.findall(r"loss (\S+)", done.stdout))))
        assert done.returncode == 0, done.stderr
    assert losses[0] == pytest.approx(losses[1], abs=0.02) and losses[0][1] < 0.7 * losses[0][0]
