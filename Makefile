PYTHON ?= python3
BIN := .venv/bin
# Where the kernel allows it, tests run with no network but loopback.
ISOLATED ?= $(shell tests/isolated true 2>/dev/null && echo tests/isolated)

.PHONY: install train test test-fast lint constraints

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	touch $@

train: install
	$(BIN)/python -m pnpscale.train $(ARGS)

test: install
	$(ISOLATED) $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

test-fast: install
	$(ISOLATED) $(BIN)/python -m pytest -m 'not slow' $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

constraints: install
	$(BIN)/uv pip freeze --python .venv --exclude-editable > constraints.txt
