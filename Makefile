PYTHON ?= python3
BIN := .venv/bin
# Where the kernel allows it, tests run with no network but loopback.
ISOLATED ?= $(shell tests/isolated true 2>/dev/null && echo tests/isolated)
# The folder of public sets: data/ here, or in a folder beside this one.
SOURCES ?= $(dir $(firstword $(wildcard data/pneumonia.zip ../*/data/pneumonia.zip)))

.PHONY: install train test test-fast manual lint constraints gpu-kit

install: .venv/installed

# uv takes the version in .python-version, and fetches it if the machine lacks it.
.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .uv
	.uv/bin/pip install --quiet --constraint constraints.txt uv
	.uv/bin/uv venv --quiet --clear --seed .venv

.venv/installed: pyproject.toml constraints.txt .venv/pyvenv.cfg
	.uv/bin/uv pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	touch $@

train: install
	$(BIN)/python -m pnpscale.train $(ARGS)

# Tests run side by side, so a thread that spins while it waits would take the core of another.
test: export OMP_WAIT_POLICY = passive
test: export OMP_NUM_THREADS = 1
test: install
	$(ISOLATED) $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-fast: install
	$(ISOLATED) $(BIN)/python -m pytest -m 'not slow' $(ARGS)

# Types the manual's commands in a temporary folder. That takes about half an hour.
manual: install
	$(ISOLATED) $(BIN)/python -m tests.manual

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

constraints: install
	$(BIN)/uv pip freeze --python .venv --exclude-editable --exclude pip > constraints.txt

gpu-kit: install
	$(BIN)/python infra/gpu_kit/build.py "$(SOURCES)/pneumonia.zip" gpu-kit
