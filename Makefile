PYTHON ?= python3
BIN := .venv/bin
export REID_ENGINE := $(CURDIR)/target/release/reid-engine

# Drivers in use refuse PTX from anything newer than 13.0.
NVCC_WHEELS := nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88 \
	nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85
# The places that build.rs looks.
NVCC_FOUND := $(NVCC)$(shell command -v nvcc)$(wildcard $(addsuffix /bin/nvcc,$(CUDA_HOME) $(CUDA_PATH) /usr/local/cuda))

.PHONY: setup build test test-cuda lint bench-onnx

setup: .venv/installed $(if $(NVCC_FOUND),,.venv/cuda/installed)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: python/pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable 'python[dev]'
	touch $@

# In a folder of its own, because PyTorch pins other versions of the same wheels. Touching build.rs makes an
# earlier CPU-only build look for nvcc again.
.venv/cuda/installed: | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade --target .venv/cuda $(NVCC_WHEELS)
	touch $@ build.rs

build: setup
	cargo build --release --locked

# CUDA tests are included wherever the driver reports a GPU. REID_REQUIRE_CUDA=1 makes its absence a failure.
test: build
	cargo test --release --locked
	if [ -n "$$REID_REQUIRE_CUDA" ] || $(REID_ENGINE) doctor --device cpu --json | grep -q '"ordinal"'; then \
		cargo test --release --locked --tests -- --ignored; else echo "no GPU: CUDA tests were not run"; fi
	$(BIN)/pytest -q python/tests

test-cuda: build
	cargo test --release --locked --tests -- --ignored
	REID_REQUIRE_CUDA=1 $(BIN)/pytest -q python/tests/engine -m cuda

lint: setup
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --no-default-features -- -D warnings
	cd python && ../$(BIN)/ruff check --config pyproject.toml . ../.ci
	cd python && ../$(BIN)/ruff format --check --config pyproject.toml . ../.ci
	$(BIN)/mypy --config-file python/pyproject.toml python/reid_train

bench-onnx: setup
	cargo build --release --locked --example time_batches
	$(BIN)/python python/benchmarks/against_onnxruntime.py target/release/examples/time_batches
