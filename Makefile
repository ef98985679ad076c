PYTHON ?= python3
BIN := .venv/bin
# A command that the Flower and Ray processes of the tests run inside, such as a network sandbox.
SANDBOX ?=

.PHONY: install wheel demo demo-deploy test test-quick bench lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The wheel as a user installs it, without the tools that the tests import.
wheel: install
	rm -rf dist
	$(BIN)/python -m build --wheel --no-isolation >/dev/null
	$(PYTHON) -m venv .venv/clean
	.venv/clean/bin/python -m pip uninstall --quiet --yes fedapp
	.venv/clean/bin/python -m pip install --quiet --constraint constraints.txt dist/*.whl

demo: install
	$(BIN)/fedapp simulate digits --clients 8 --partition shards --out runs/demo --overwrite

demo-deploy: install
	PATH="$(abspath $(BIN)):$$PATH" $(SANDBOX) deploy/demo.sh

test: wheel
	$(SANDBOX) $(BIN)/pytest --numprocesses 2 --dist loadgroup

test-quick: install
	$(SANDBOX) $(BIN)/pytest --numprocesses 2 -m 'not slow'

bench: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt 'pfl==0.6.*'
	PATH="$(CURDIR)/$(BIN):$$PATH" $(SANDBOX) python -m benchmarks.cycles $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
