PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
KERNELS := CMakeLists.txt $(wildcard shard_worker/kernels/*.* shard_worker/kernels/*/*.* shard_worker/kernels/*/*/*)
# These tests have targets of their own.
BUILDS := install kernels/test_other_builds.py
APART := $(BUILDS) deploy containers gpu_sizes fake_cuda

.PHONY: demo serve test test-triton test-fake-cuda test-install test-deploy test-containers lint
.PHONY: bench gpu-check gpu-wheels protos surface

demo: .venv/server
	$(BIN)/python examples/demo.py

serve: .venv/server
	exec $(BIN)/shardmesh serve $(MODEL) $(ARGS)

# Four files at a time, since many tests mostly wait for a deadline. ARGS=-n0 runs them in turn.
# They share the cores, so torch's idle threads must sleep instead of spinning.
test: .venv/dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n4 --dist loadfile --no-loadscope-reorder $(APART:%=--ignore tests/%) $(ARGS)

# The GPU path without a GPU: compiled for real GPUs, and run under Triton's interpreter.
test-triton: .venv/dev
	$(BIN)/pytest -n3 --dist worksteal tests/gpu_sizes
	$(BIN)/pytest -n2 tests/gpu/test_compile.py
	$(BIN)/python -m benchmarks.gpu --device cpu

# Warm-up and capture on fake CUDA tensors. That needs torch's CUDA build, in build/cuda-venv.
test-fake-cuda:
	tests/fake_cuda/run $(PYTHON)

# Installs the package into new environments, and builds the kernels for Arm and with sanitizers.
test-install: .venv/dev
	$(BIN)/pytest -n2 --dist loadfile $(BUILDS:%=tests/%) $(ARGS)

# The Helm chart, the systemd unit and Ray, between network namespaces. It needs root.
test-deploy: .venv/dev
	$(BIN)/pytest -n2 --dist loadfile tests/deploy $(ARGS)

# Builds the images with Podman, and runs the Compose file. It needs root.
test-containers: .venv/dev
	$(BIN)/pytest tests/containers $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(BIN)/buf format --diff --exit-code protos
	protos/stubs.sh check $(BIN)
	$(BIN)/python -m surface

# Records the public surface as released, unless it has lost something. ARGS may name another tree.
surface: .venv/dev
	$(BIN)/python -m surface --record $(ARGS)

bench: .venv/server
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing, so that it runs on a host with no network. It takes .venv if there is one.
gpu-check:
	$(if $(wildcard .venv/dev),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu $(ARGS)

gpu-wheels: .venv/created
	$(BIN)/python -m benchmarks.gpu.checkout

protos: .venv/dev
	protos/stubs.sh write $(BIN)

.venv/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "Shardmesh needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(INSTALL) --upgrade pip
	@touch $@

.venv/server: .venv/created pyproject.toml constraints.txt $(KERNELS)
	@echo "Installing Shardmesh into .venv and compiling its kernels. The first time takes minutes."
	$(INSTALL) --build-constraint constraints.txt --editable '.[server]'
	@touch $@

.venv/dev: .venv/server
	$(INSTALL) --group dev
	@touch $@
