# Each target builds .venv itself. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2

.PHONY: demo test test-all test-heavy lint bench image-test compose-check

demo: .venv/.plain
	$(BIN)/opyard demo

test: .venv/.dev
	$(PYTEST) -m "not heavy and not cuda"

# Downloads a model, installs packages, and needs about 16 GB of memory.
test-heavy: .venv/.dev
	$(PYTEST) --dist loadfile -m "heavy and not cuda"

test-all: test test-heavy

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# Uses Docker if there is an engine. If not, it needs root, buildah, debootstrap and iproute2.
image-test: .venv/.dev
	$(BIN)/python docker/image_test.py $(ARGS)

COMPOSE ?= docker compose
compose-check: .venv/.dev
	$(BIN)/python docker/compose_check.py $(COMPOSE)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.plain: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/.plain
