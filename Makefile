PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := pip install --quiet --no-compile --constraint constraints.txt
# A command that the Flower and Ray processes of the tests run inside, such as a network sandbox.
SANDBOX ?=
# The tests start hundreds of processes, and each would otherwise compile torch afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install wheel demo demo-deploy test test-quick bench lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m $(PIP_INSTALL) --editable '.[dev]'
	touch $@

# The wheel as a user installs it, without the tools that the tests import.
wheel:
	$(PYTHON) -m venv .venv-wheel
	.venv-wheel/bin/python -m $(PIP_INSTALL) .

demo: install
	$(BIN)/fedapp simulate digits --clients 8 --partition shards --out runs/demo --overwrite

demo-deploy: install
	PATH="$(abspath $(BIN)):$$PATH" $(SANDBOX) deploy/demo.sh

test: install wheel
	$(SANDBOX) $(BIN)/pytest --numprocesses 2 --dist loadgroup --durations 40

test-quick: install
	$(SANDBOX) $(BIN)/pytest --numprocesses 2 -m 'not slow'

bench: install
	$(BIN)/python -m $(PIP_INSTALL) 'pfl==0.6.*'
	PATH="$(CURDIR)/$(BIN):$$PATH" $(SANDBOX) python -m benchmarks.cycles $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
