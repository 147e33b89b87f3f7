PYTHON ?= python3
BIN := .venv/bin
export REID_ENGINE := $(CURDIR)/target/release/reid-engine

# Drivers in use refuse PTX from anything newer than 13.0.
NVCC_WHEELS := nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88 \
	nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85
# Blackwell's machine code needs a later assembler, which takes that PTX too.
PTXAS_WHEEL := nvidia-cuda-nvcc==13.2.86
# The places that build.rs looks.
NVCC_FOUND := $(NVCC)$(shell command -v nvcc)$(wildcard $(addsuffix /bin/nvcc,$(CUDA_HOME) $(CUDA_PATH) /usr/local/cuda))

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
FOR_ARM := NVCC=none CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER='qemu-aarch64 -L /usr/aarch64-linux-gnu'
IN_SCRATCH := scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && cd "$$scratch"
# Installs share the checkout's compiled dependencies, and leave its binary alone.
SHARING_BUILDS := CARGO_BUILD_BUILD_DIR='$(TARGET)' CARGO_TARGET_DIR='$(TARGET)/install'
# Compares the command that follows it with the checkout's own binary.
AGREES := $(PYTHON) '$(CURDIR)/python/tests/agrees.py' '$(TARGET)/release/reid-engine'
# One selection of packages for every test, because each selection compiles the library again with its own features.
CARGO_TEST := cargo test --release --locked --workspace --exclude reid-header
# One process and one thread for each core, since most tests are too small to use more.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses logical --maxprocesses 4 --dist loadfile

.PHONY: setup nvcc build build-tests test test-cuda test-kernels test-arm lint lint-rust lint-python bench gpu-check
.PHONY: release test-release test-install test-install-git test-install-archive

setup: .venv/installed nvcc

nvcc: $(BIN)/pip $(if $(NVCC_FOUND),,.venv/cuda/installed) .venv/ptxas/installed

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

.venv/ptxas/installed: | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/ptxas $(PTXAS_WHEEL)
	touch $@ build.rs

build: setup
	cargo build --release --locked

# This builds the binary too.
build-tests: nvcc
	$(CARGO_TEST) --no-run

# CUDA tests are included wherever the driver reports a GPU. REID_REQUIRE_CUDA=1 makes its absence a failure.
test: setup build-tests
	$(CARGO_TEST)
	if [ -n "$$REID_REQUIRE_CUDA" ] || $(REID_ENGINE) doctor --device cpu --json | grep -q '"ordinal"'; then \
		$(CARGO_TEST) --tests -- --ignored; else echo "no GPU: CUDA tests were not run"; fi
	$(PYTEST) python/tests
	$(MAKE) -C bindings test

test-cuda: setup build-tests
	$(CARGO_TEST) --tests -- --ignored
	REID_REQUIRE_CUDA=1 $(PYTEST) python/tests/engine -m cuda

# The CUDA tests in Rust whose results depend on the kind of GPU.
test-kernels:
	$(CARGO_TEST) --quiet --lib --test host -- --ignored

# It needs Rust's standard library for that target, aarch64-linux-gnu-gcc and qemu-user.
test-arm:
	$(FOR_ARM) cargo test --locked --no-default-features --target aarch64-unknown-linux-gnu --lib --test api

# Fills target/dist for x86-64 and for Jetson.
release:
	$(MAKE) -C release

# Of what `make release` last built.
test-release: build
	$(MAKE) -C release test

test-install: test-install-git test-install-archive

# Of the last commit.
test-install-git: build
	$(IN_SCRATCH) && $(SHARING_BUILDS) cargo install --locked --root . \
		--git 'file://$(CURDIR)' --rev $$(git -C '$(CURDIR)' rev-parse HEAD) reid-engine && \
	$(AGREES) "$$scratch/bin/reid-engine"

test-install-archive: build
	rm -f '$(TARGET)'/package/reid-engine-*.crate
	cargo package --locked --allow-dirty --no-verify
	$(IN_SCRATCH) && tar -xzf '$(TARGET)'/package/reid-engine-*.crate && \
	$(SHARING_BUILDS) cargo install --locked --root . --path reid-engine-* && rm -r reid-engine-* && \
	$(AGREES) "$$scratch/bin/reid-engine"

lint: lint-rust lint-python
	$(MAKE) -C bindings lint

lint-rust:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --no-default-features -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc --locked --no-deps
	cd fuzz && cargo fmt --check && cargo clippy --locked --target-dir '$(TARGET)' -- -D warnings

lint-python: setup
	cd python && ../$(BIN)/ruff check --config pyproject.toml . ../.ci ../tools ../fuzz ../release
	cd python && ../$(BIN)/ruff format --check --config pyproject.toml . ../.ci ../tools ../fuzz ../release
	$(BIN)/mypy --config-file python/pyproject.toml python/reid_train tools

bench: build
	$(BIN)/reid-train bench --arch cfd-r50 --chart target/cfd-r50.png
	$(BIN)/reid-train bench --arch vit-b --chart target/vit-b.png

gpu-check: setup
	$(BIN)/python tools/gpu_check/pack.py
