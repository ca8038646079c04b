PYTHON ?= python3
JOBS ?= 2

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
# The real model code that the tests patch. Some of it would bring a whole stack, and pin another torch.
WITHOUT_DEPENDENCIES := $(wildcard tests/requirements*no-deps*.txt)
APART := tests/requirements-models-apart.txt
WITH_DEPENDENCIES := $(filter-out $(WITHOUT_DEPENDENCIES) $(APART),$(wildcard tests/requirements*.txt))

.PHONY: run test lint

run: .venv/boltz.done
	$(BIN)/trinorm bench layer --quick

test: .venv/tests.done .venv/tritons.done .venv/models.done
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(JOBS) --dist worksteal $(ARGS)

lint: .venv/tools.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/package.done: pyproject.toml
	@echo "Installing trinorm and PyTorch in .venv. The first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	$(PIP) --editable .
	@touch $@

# Only its layers, which need none of its pinned packages.
.venv/boltz.done: .venv/package.done
	$(PIP) einops scipy
	$(PIP) --no-deps --ignore-requires-python boltz==2.2.1
	@touch $@

.venv/tools.done: .venv/package.done
	$(PIP) --group dev
	@touch $@

.venv/tests.done: .venv/tools.done $(WITH_DEPENDENCIES) $(WITHOUT_DEPENDENCIES)
	$(foreach file,$(WITH_DEPENDENCIES),$(PIP) --requirement $(file) &&) true
	$(foreach file,$(WITHOUT_DEPENDENCIES),$(PIP) --no-deps --requirement $(file) &&) true
	@touch $@

.venv/models.done: .venv/package.done $(APART)
	$(PIP) --no-deps --upgrade --ignore-requires-python --target .venv/models --requirement $(APART)
	@touch $@

# tests/test_compile.py uses these in place of the Triton that torch pins.
.venv/tritons.done: .venv/package.done
	$(PIP) --no-deps --upgrade --target .venv/tritons/3.3.1 triton==3.3.1
	$(PIP) --no-deps --upgrade --target .venv/tritons/3.6.0 triton==3.6.0
	$(PIP) --no-deps --upgrade --target .venv/tritons/newest triton
	@touch $@
