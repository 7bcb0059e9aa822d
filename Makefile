# Each target creates .venv and installs what it needs.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-ecosystem test-soak lint bench
.PRECIOUS: .venv/has-%

demo: .venv/has-examples
	$(BIN)/python examples/demo.py

test: .venv/has-test
	$(BIN)/pytest -q -n 2 $(ARGS)

test-soak: .venv/has-test
	$(BIN)/pytest -q tests/soak $(ARGS)

test-ecosystem: .venv-ecosystem/ready
	.venv-ecosystem/bin/pytest -q -n 2 tests/ecosystem $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

# The libraries need torchvision, and so a torch of their own. MosaicML's pins would hold the others back.
.venv-ecosystem/ready: pyproject.toml tests/ecosystem/requirements.txt
	$(PYTHON) -m venv .venv-ecosystem
	.venv-ecosystem/bin/python -m pip install --quiet --requirement tests/ecosystem/requirements.txt --editable .
	.venv-ecosystem/bin/python -m pip install --quiet --no-deps mosaicml-streaming==0.13.0
	touch $@
