# Needs Python 3.14 and Java 25. Everything else is installed into .venv.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Each process has its own JVM, and takes whole files, whose tests share fixtures.
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile

.PHONY: demo test test-slow lint docs airflow benchmarks install

demo: install
	$(BIN)/safro demo --lake demo

test: install
	$(PYTEST)

test-slow: install
	$(PYTEST) -m slow $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_reference.py --check

docs: install
	$(BIN)/python scripts/generate_reference.py

airflow: install
	$(BIN)/safro airflow

benchmarks: install
	$(BIN)/python -m benchmarks

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@command -v $(PYTHON) >/dev/null || { echo "SaFRO needs $(PYTHON): put it on PATH, or run make PYTHON=/path/to/it"; exit 1; }
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[airflow,dev]'
	touch $@
