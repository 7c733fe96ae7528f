# Every target sets up what it needs in .venv. `make PYTHON=python3.12 demo` picks the interpreter.
PYTHON ?= python3
PYTEST_ARGS ?= -n 2 --dist worksteal
BIN := .venv/bin
# Bytecode is compiled now, so that the first run starts as quickly as later ones.
INSTALL := $(BIN)/python -m uv pip install --quiet --compile-bytecode --python $(BIN)/python -c constraints.txt

.PHONY: demo test lint lowest benchmarks wheel install install-dev install-benchmarks

demo: install
	$(BIN)/dasknw demo demo

test: install-dev
	$(BIN)/pytest $(PYTEST_ARGS)

lint: install-dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The oldest dependencies that pyproject.toml allows, around the package as a user installs it.
lowest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --quiet --python .venv-lowest --resolution lowest-direct --refresh-package dasknw ".[s3,dashboard]"
	.venv-lowest/bin/dasknw demo .venv-lowest/demo
	.venv-lowest/bin/python tests/smoke.py

# Measures every table in docs/ again, in about an hour. ONLY=jobs.py picks some.
benchmarks: install-benchmarks
	$(BIN)/python benchmarks/manual.py $(ONLY)

wheel: install-dev
	$(BIN)/python -m build

install: .venv/installed
install-dev: .venv/installed-dev
install-benchmarks: .venv/installed-benchmarks

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e .
	$(BIN)/python -m compileall -q dasknw
	@touch $@

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e ".[$*]"
	$(BIN)/python -m compileall -q dasknw
	@touch $@

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dasknw needs Python 3.11 or later: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt uv
