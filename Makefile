PYTHON ?= python3
PYTHON312 ?= python3.12
PYTHON314 ?= python3.14
BIN := .venv/bin

.PHONY: demo test test-xla test-ecosystem test-newest test-python314 test-tensorflow test-scale test-differential test-cuda test-gpu lint docs bench scaling accuracy help clean

demo: .venv/has-examples  ## Trains a digit classifier.
	$(BIN)/python examples/digits.py

test: .venv/has-test  ## Runs the tests.
	@$(BIN)/python -m compileall -q mini_jax  # Many tests start Python, which may be set to keep no bytecode.
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

test-xla: .venv/has-test  ## Runs them with every eager operation compiled, which takes much longer.
	JAX_EAGER_ON_HOST=0 $(BIN)/python -m pytest -q -n auto --maxprocesses 8

test-ecosystem: .venv-ecosystem/ready  ## Runs optax, flax, equinox and others through the alias.
	.venv-ecosystem/bin/python -m mini_jax -m pytest -q tests/ecosystem

test-newest: .venv-newest/ready  ## Runs flax and optax through the alias on JAX 0.12.2's jaxlib. It needs Python 3.12.
	.venv-newest/bin/python -m mini_jax -m pytest -q tests/ecosystem/test_training_libraries.py -k "nnx or optax or is_mini_jax"

test-python314: .venv-python314/ready  ## Runs a quick part of the tests on Python 3.14.
	.venv-python314/bin/python -m pytest -q -n 2 tests/_base tests/stored tests/compat/test_alias.py tests/compat/test_processes.py \
		tests/_staged/jit/test_jit.py tests/test_newer_api.py

test-tensorflow: .venv-tensorflow/ready  ## Runs jax2tf against the real TensorFlow.
	.venv-tensorflow/bin/python -m pytest -q tests/experimental/test_jax2tf.py "tests/test_docs.py::test_the_samples_run[docs/export.md]"

test-scale: .venv/has-test  ## Runs the tests of memory, size, interrupts and parsers at their full size.
	$(BIN)/python -m pytest -q --full-size tests/robustness/test_scale.py tests/robustness/test_threads.py \
		tests/numpy/test_vectorize.py tests/export/test_fuzzing.py tests/experimental/test_source_mapper.py \
		tests/experimental/sparse

test-differential: .venv-differential/ready  ## Compares many random programs with NumPy, across tiers and passes, and with JAX.
	.venv-differential/bin/python -m pytest -q -n auto --maxprocesses 8 --full-size tests/differential/*.py tests/_passes \
		tests/_staged/test_composition.py

test-cuda: .venv-cuda/ready  ## Has NVIDIA's compiler build every primitive and some models for an H100. It needs no GPU.
	JAX_PLATFORMS=cpu .venv-cuda/bin/python -m pytest -q -n auto --maxprocesses 8 tests/cuda

# A machine with a GPU often has JAX and no network. Only where $(PYTHON) lacks something is an environment made.
test-gpu: HAS_ALL := import importlib.util as u; assert all(map(u.find_spec, ["jax", "pytest", "xdist"]))
test-gpu: ON_DEVICE = $(shell $(PYTHON) -c '$(HAS_ALL)' 2>/dev/null && echo $(PYTHON) || echo .venv-differential/bin/python)
test-gpu:  ## Tests the default device, and times models and kernels on it beside JAX and PyTorch.
	@[ "$(ON_DEVICE)" = "$(PYTHON)" ] || $(MAKE) .venv-differential/ready
	JAX_PLATFORMS=$$JAX_PLATFORMS XLA_PYTHON_CLIENT_PREALLOCATE=false $(ON_DEVICE) -m pytest -q -n auto --maxprocesses 16 --full-size tests/gpu
	$(ON_DEVICE) benchmarks/compare.py --rounds 1 --together model triton

lint: .venv/has-lint  ## Checks style, types and the layers.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-examples  ## Writes the API reference to build/reference.
	$(BIN)/python docs/make_reference.py build/reference

bench: .venv/has-bench  ## Times mini_jax beside JAX, NumPy and, if .venv has it, PyTorch. Use an idle machine.
	$(BIN)/python benchmarks/compare.py --rounds 2 model sharded
	$(BIN)/python benchmarks/compare.py --rounds 2 --together --without model --without sharded --without lengths
	$(BIN)/python benchmarks/compare.py --rounds 1 lengths
	$(BIN)/python benchmarks/sparse_jacobian.py

scaling: .venv/has-test  ## Checks that each CPU rewrite costs in proportion to its size. Use an idle machine.
	$(BIN)/python benchmarks/scaling.py

accuracy: .venv/has-test  ## Prints the table of docs/accuracy.md.
	$(BIN)/python benchmarks/accuracy.py

help:  ## Lists the targets.
	@sed -n 's/^\([a-z-]*\):.*## /\1: /p' Makefile

clean:  ## Removes the environments and what was built.
	rm -rf .venv .venv-conda .venv-cuda .venv-differential .venv-ecosystem .venv-newest .venv-python314 .venv-tensorflow build dist *.egg-info

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("mini_jax needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# Installs mini_jax with one of its extras.
.venv/has-%: pyproject.toml | $(BIN)/python
	@echo "Installing mini_jax[$*] into .venv"
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

# These libraries bring the real jax with them, so they get an environment of their own.
.venv-ecosystem/ready: pyproject.toml tests/ecosystem/requirements.txt
	$(PYTHON) -m venv .venv-ecosystem
	@.venv-ecosystem/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --editable . -r tests/ecosystem/requirements.txt
	@touch $@

.venv-newest/ready: pyproject.toml tests/ecosystem/requirements-newest.txt
	$(PYTHON312) -m venv .venv-newest
	@.venv-newest/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --editable . -r tests/ecosystem/requirements-newest.txt
	@touch $@

.venv-python314/ready: pyproject.toml
	$(PYTHON314) -m venv .venv-python314
	@.venv-python314/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --editable . pytest pytest-xdist absl-py ipython
	@touch $@

.venv-cuda/ready: pyproject.toml tests/cuda/requirements.txt
	$(PYTHON) -m venv .venv-cuda
	@.venv-cuda/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --editable . -r tests/cuda/requirements.txt
	@touch $@

.venv-tensorflow/ready: pyproject.toml
	$(PYTHON) -m venv .venv-tensorflow
	@.venv-tensorflow/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[tensorflow]' pytest
	@touch $@

.venv-differential/ready: pyproject.toml
	$(PYTHON) -m venv .venv-differential
	@.venv-differential/bin/python -m pip install --quiet --disable-pip-version-check --editable . jax==0.10.2 pytest pytest-xdist
	@touch $@
