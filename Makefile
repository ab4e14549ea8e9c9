# Each target builds .venv itself. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2

.PHONY: demo test test-all test-heavy lint bench

demo: .venv/.plain
	$(BIN)/opyard demo

test: .venv/.dev
	$(PYTEST) -m "not heavy"

# Downloads a model, installs packages, and needs about 16 GB of memory.
test-heavy: .venv/.dev
	$(PYTEST) --dist loadfile -m heavy

test-all: test test-heavy

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.plain: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/.plain
