PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=worksteal

.PHONY: demo test test-all test-exhaustive lint api

demo: $(VENV)/.has-demos
	$(BIN)/python demos/autoencoder.py

test: $(VENV)/.has-test
	$(PYTEST) -m "not exhaustive"

# What `test` leaves out; tests/exhaustive.py says which tests those are.
test-exhaustive: $(VENV)/.has-test
	$(PYTEST) -m exhaustive

test-all: test test-exhaustive

# mypy reads the types of PyTorch and matplotlib, which come with the extra "test".
lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

api: $(VENV)/.has-test
	$(BIN)/python docs/make_api.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the project with one of its extras.
$(VENV)/.has-%: setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
