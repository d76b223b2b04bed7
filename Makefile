PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs floors

demo: .venv/installed-demo
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/mkdocs build --strict

# The tests, with each dependency at the oldest release that pyproject.toml allows.
floors:
	$(PYTHON) -m venv .venv-floors
	sed -n '/^dependencies/,/^examples/p' pyproject.toml | grep -oE '[a-z-]+>=[0-9.]+' \
		| sed 's/>=/==/' > .venv-floors/floors.txt
	.venv-floors/bin/python -m pip install --quiet --constraint .venv-floors/floors.txt ".[dev]"
	.venv-floors/bin/python -m pytest -q -n 2 --dist worksteal

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv/installed-demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[plots]" statsmodels
	touch $@

# The patches for laplace-torch, applied and checked in build/upstream. See contrib/upstream.
.PHONY: upstream
upstream: .venv/installed
	$(BIN)/python contrib/upstream/check.py $(ARGS)
