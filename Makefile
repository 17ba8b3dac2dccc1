PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# What a build depends on: a change to any of these installs again.
SOURCES := pyproject.toml setup.py $(shell find npumat/_kernels/c rknpu/_host/c -type f)

.PHONY: demo test lint bench soak clean

demo: $(VENV)/.examples
	$(BIN)/python examples/01_matmul.py

# ARGS=--full adds every emulated chip, the slow tests, and those that download a model.
# Hundreds of tests start a Python, so bytecode is cached even where the environment says not to.
test: $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
		$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/python .ci/check_imports.py

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.test
	$(BIN)/python -m tests.soak $(ARGS)
	$(BIN)/python -m pytest -n auto --exhaustive tests/conformance/test_faults.py \
		tests/conformance/test_growing.py tests/emu/rknn/test_emulate.py

clean:
	rm -rf $(VENV) build *.egg-info npumat/_kernels/*.so rknpu/_host/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the project with the extra that the stamp is named after.
$(VENV)/.%: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
