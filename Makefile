PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q
ORDINARY := not fuzz and not long and not pretrained and not hub and not docs
BACKENDS ?= jax torch
BENCHMARKS ?= core backends anywhere stages toolbox losses reading privacy derivatives no_gradient curvature split split_load pretrained

# Packages are installed uncompiled, so that only the modules in use are compiled, and only once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-backends test-device test-docs test-fuzz test-hub test-long test-pretrained \
	test-versions test-install lint docs bench bench-pretrained bench-quick bench-accuracy

demo: $(VENV)/.demo  ## Train on handwritten digits through hooks.
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev  ## The test suite, on the backend that KERAS_BACKEND names or on TensorFlow.
	$(PYTEST) -n 2 --dist worksteal -m "$(ORDINARY)"

test-backends: $(VENV)/.dev  ## The same suite on JAX and PyTorch.
	for backend in $(BACKENDS); do KERAS_BACKEND=$$backend \
		$(PYTEST) -n 2 --dist worksteal -m "$(ORDINARY) and not once" || exit 1; done

test-device: $(VENV)/.dev  ## The PyTorch backend on a simulated GPU. TESTS=tests runs the whole suite there.
	KERAS_BACKEND=torch KERAS_TORCH_DEVICE=sim \
		$(PYTEST) -n 2 --dist worksteal -m "$(ORDINARY) and not once" $(or $(TESTS),tests/device)

test-docs: $(VENV)/.dev  ## Every notebook, and every Python block in the README and docs.
	$(PYTEST) -n 2 --dist worksteal -m "docs and not pretrained"

test-fuzz: $(VENV)/.dev  ## Random models and every stock layer against stock `fit`, on each backend.
	for backend in tensorflow $(BACKENDS); do KERAS_BACKEND=$$backend \
		$(PYTEST) -n 2 --dist worksteal -rs -m fuzz tests || exit 1; done

test-long: $(VENV)/.dev  ## Long training runs and the slowest networks, on each backend.
	for backend in tensorflow $(BACKENDS); do KERAS_BACKEND=$$backend \
		$(PYTEST) -n 2 --dist worksteal -m long tests || exit 1; done

test-hub: $(VENV)-pretrained/.ready  ## Small KerasHub tasks with random weights.
	for backend in tensorflow jax; do KERAS_BACKEND=$$backend \
		$(VENV)-pretrained/bin/python -m pytest -q -m hub tests/model/test_tasks.py || exit 1; done

test-pretrained: $(VENV)-pretrained/.ready  ## Downloads DistilBERT, and runs its notebook too.
	$(VENV)-pretrained/bin/python -m pytest -q -m pretrained tests/model/test_pretrained.py tests/test_docs.py

test-versions:  ## The suite on the oldest supported versions, and on the newest.
	.ci/versions

test-install:  ## Installs into empty environments. FROM picks: wheel sdist git.
	PYTHON=$(PYTHON) .ci/install $(or $(FROM),wheel sdist git)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev  ## Builds the manual into site/.
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.dev  ## Prints the speed and memory tables of docs/benchmarks.md. BENCHMARKS picks some.
	for name in $(filter-out pretrained,$(BENCHMARKS)); do $(BIN)/python -m benchmarks.$$name || exit 1; done
	$(if $(filter pretrained,$(BENCHMARKS)),$(MAKE) bench-pretrained)

bench-pretrained: $(VENV)-pretrained/.ready
	$(VENV)-pretrained/bin/python -m benchmarks.pretrained

bench-quick:  ## A rough form of the first two sections, in about five minutes.
	ROUNDS=3 $(MAKE) bench BENCHMARKS="core backends"

bench-accuracy:  ## The tables that need no quiet machine, each on the backend that it names.
	KERAS_BACKEND=jax $(MAKE) bench BENCHMARKS="privacy_accuracy synthetic_accuracy losses_accuracy"
	KERAS_BACKEND=tensorflow $(MAKE) bench BENCHMARKS="gradcheck split_accuracy"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	$(if $(filter dev,$*),$(BIN)/python -m pip install --quiet --no-compile --no-deps kronfluence)
	touch $@

# KerasHub needs an older Keras than the newest, so it gets an environment of its own.
$(VENV)-pretrained/.ready: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable ".[pretrained]"
	touch $@
