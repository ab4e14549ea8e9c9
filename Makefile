# Each target builds .venv itself. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2
# The extra for the GPU: cuda13, or cuda12 for a driver older than 580.
CUDA ?= cuda13
TEST_DEVICE ?= cuda
# The tests start hundreds of servers, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-heavy test-services test-postgres test-cuda test-torch test-gpu gpu-kit test-tiles fuzz sanitize soak lint bench bench-peers image-test compose-check

demo: .venv/.plain
	$(BIN)/opyard demo

test: .venv/.dev
	$(PYTEST) -m "not slow and not heavy and not cuda"

# Downloads a model, installs packages, and needs about 16 GB of memory. It also needs PostgreSQL,
# Chromium and nginx, which the scripts .ci/install-… get.
test-heavy: .venv/.dev
	$(PYTEST) --dist loadfile -m "(slow or heavy) and not cuda and not torch"

# The part of test-heavy that drives a cluster, a browser, a proxy, fuzzers and the docs' examples,
# and that tries wrong kernels, the kernels' working memory and the lowest versions that we allow.
# It starts with the slow tests, which are mostly the rest of the sweeps that `test` samples.
test-services: .venv/.dev
	$(PYTEST) -m "slow and not heavy and not cuda"
	$(PYTEST) --dist loadfile -m "heavy and not cuda and not torch" \
		$(addprefix tests/,client cluster frontend fuzz server web project/test_docs.py publishing/test_trials.py ops/test_workspace.py) \
		tests/project/test_install.py::test_the_lowest_versions_run_the_demo_with_a_log_that_is_all_json \
		--ignore tests/cluster/test_signatures.py --ignore tests/server/test_footprint.py

# The part of test-heavy that starts a PostgreSQL of its own. .ci/install-postgres gets the programs.
test-postgres: .venv/.dev
	$(BIN)/pytest -q -m heavy -k postgres tests/publishing

# Needs no GPU. It compiles with NVRTC, and runs servers on the simulated GPU of tests/simulator.
test-cuda: .venv/.$(CUDA)
	$(PYTEST) -m cuda

test-torch: .venv/.bench
	$(BIN)/pytest -q -m torch tests/client

test-all: test test-heavy test-cuda test-torch

# On a real card, or with TEST_DEVICE=simulated. With no card, the first line fails and says why.
test-gpu: .venv/.$(CUDA)
ifeq ($(TEST_DEVICE),cuda)
	$(BIN)/opyard serve --device cuda --port 0 --exit-with-stdin </dev/null
endif
	TEST_DEVICE=$(TEST_DEVICE) $(PYTEST) -m "not cpu" \
		tests/ops tests/compiler tests/control tests/cuda tests/onnx tests/training tests/array_api tests/project/test_encoder.py \
		$(patsubst %,tests/client/test_%.py,functions indexing operators views)

# For a GPU's machine that has no package index. KIT_PYTHON is that machine's version.
KIT_PYTHON ?= 3.12
gpu-kit: | $(BIN)/pip
	$(BIN)/python tests/gpu_kit/build.py build/gpu-kit --python $(KIT_PYTHON) --cuda $(CUDA)

# For each fuzzer, which makes about 20 minutes in all.
FUZZ_SECONDS ?= 60
fuzz: .venv/.dev
	FUZZ_SECONDS=$(FUZZ_SECONDS) $(BIN)/pytest -q -rP tests/fuzz

# Needs GCC's libasan.
sanitize: .venv/.dev
	$(PYTEST) -p sanitizer.everywhere -m "not heavy" \
		$(patsubst %,tests/compiler/test_%.py,random_graphs epilogues) \
		$(patsubst %,tests/control/test_%.py,random_programs routines symbolic_plans data_lengths) \
		$(patsubst %,tests/ops/test_%.py,tuned_matmul convolution attention factor_types generated_elementwise long_tables)

# The tiles of other CPUs, which the compiler builds from this one's own instructions. Then their
# factors: NEON's dot product, VNNI's and bfloat16's, and the pairs of a CPU that has none.
test-tiles: .venv/.dev
	for macro in __AVX512F__ __ARM_NEON; do CC="cc -D$$macro" $(PYTEST) -m "not heavy" \
		$(patsubst %,tests/ops/test_%.py,tuned_matmul convolution attention long_tables) || exit; done
	for flags in "-D__ARM_NEON -D__ARM_FEATURE_DOTPROD" "-D__ARM_NEON -D__AVXVNNI__ -D__AVX512BF16__" \
		"-U__AVX512F__ -U__AVX512VNNI__ -U__AVXVNNI__ -U__AVX512BF16__ -U__ARM_FEATURE_DOTPROD"; do \
		CC="cc $$flags" $(PYTEST) tests/ops/test_factor_types.py || exit; done

# Needs user namespaces, for a small disk of its own to fill.
soak: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench $(if $(shell command -v nvidia-smi),.venv/.$(CUDA))
	$(BIN)/python -m benchmarks $(ARGS)

# As bench, with the peers that cannot share .venv's packages. It downloads five models, and
# keeps their exports in build/exported.
bench-peers: .venv/.triton .venv/.exporter
	$(MAKE) bench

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

.venv/.bench: .venv/.dev
	$(BIN)/pip install -q -e ".[bench]"
	touch $@

# Only the server in the wheel is used, and its Python back end needs NumPy 1.
.venv/.triton: | $(BIN)/pip
	$(BIN)/python -m venv .venv/triton
	.venv/triton/bin/pip install -q --no-deps nvidia-pytriton==0.7.0 "numpy<2"
	touch $@

# transformers needs an older tokenizers than the examples do. Only an export sees this folder.
.venv/.exporter: | $(BIN)/pip
	$(BIN)/pip install -q --upgrade --target .venv/exporter "transformers==5.*" onnxscript
	touch $@

# The two builds of CuPy have the same files, so one must go before the other comes.
.venv/.cuda12 .venv/.cuda13: .venv/.%: .venv/.dev
	rm -f .venv/.cuda1*
	$(BIN)/pip uninstall -qqy $(filter-out cupy-$*x,cupy-cuda12x cupy-cuda13x)
	$(BIN)/pip install -q -e ".[dev,$*]"
	touch $@
