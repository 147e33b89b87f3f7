# What a release holds, for each processor: an archive of the binary and the C library, the wheel, and a Dockerfile.
ARCHS ?= x86_64 aarch64
# Each one's REID_CUDA_ARCHS. An empty list means every GPU that nvcc knows.
GPUS_x86_64 ?=
GPUS_aarch64 ?= 87
BASE_x86_64 := amd64/debian:12-slim
BASE_aarch64 := arm64v8/ubuntu:22.04
PYTHON ?= python3

ROOT := $(abspath ..)
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),$(ROOT)/target))
DIST := $(TARGET)/dist
CROSS := $(TARGET)/cross
TOOLS := $(CROSS)/tools
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' $(ROOT)/Cargo.toml)
REID_ENGINE := $(TARGET)/release/reid-engine
CONDA_CREATE := micromamba create --yes --quiet --override-channels --channel conda-forge --prefix
need = command -v $1 >/dev/null || { echo "this needs $1: see docs/installing.md" >&2; false; }

# A driver loads kernels from no later major release than its own, and JetPack 6.0's is for CUDA 12.2.
CUDA := 12.2
GLIBC := 2.28
# Only make's command line replaces this. build.rs fails if it cannot run an nvcc that is named.
export NVCC := $(TOOLS)/bin/nvcc
ifeq ($(filter-out none,$(NVCC)),)
$(error a release must hold the kernels, so NVCC must name a compiler)
endif
# nvcc 12.2 refuses any g++ after 12.
export NVCC_PREPEND_FLAGS := -ccbin $(TOOLS)/bin/x86_64-conda-linux-gnu-g++
export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER := $(TOOLS)/bin/x86_64-conda-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER := $(TOOLS)/bin/aarch64-conda-linux-gnu-gcc
export CC_x86_64_unknown_linux_gnu := $(CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER)
export CC_aarch64_unknown_linux_gnu := $(CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER)

# For the rules below, whose stem is the processor.
TRIPLE = $*-unknown-linux-gnu
NAME = reid-engine-$(VERSION)-$*-linux
STAGE = $(CROSS)/stage/$(NAME)
FOR_ARCH = CARGO_TARGET_DIR='$(CROSS)' CARGO_BUILD_TARGET=$(TRIPLE) REID_CUDA_ARCHS=$(GPUS_$*)
BUILDS := $(ARCHS:%=build-%)
TESTS := $(ARCHS:%=test-%)

.PHONY: all begin test $(BUILDS) $(TESTS)
.NOTPARALLEL:

# The checksums come last, so a folder that has them is complete.
all: $(BUILDS)
	cp $(ROOT)/LICENSE '$(DIST)'
	cp $(ROOT)/weights/README.md '$(DIST)/starter-model.md'
	cd '$(DIST)' && sha256sum LICENSE starter-model.md */* >SHA256SUMS && cat SHA256SUMS

begin:
	@[ "$$(uname -sm)" = 'Linux x86_64' ] || { echo 'a release is built on x86-64 Linux' >&2; false; }
	@for triple in $(ARCHS:%=%-unknown-linux-gnu); do \
		[ -d "$$(rustc --print target-libdir --target $$triple)" ] || rustup target add $$triple || exit; done
	rm -rf '$(DIST)' '$(CROSS)/stage'

# conda-forge's `specs` files would make every program look for its libraries in this folder.
$(TOOLS)/installed:
	@$(call need,micromamba)
	$(CONDA_CREATE) '$(TOOLS)' cuda-nvcc-impl=$(CUDA) gxx_impl_linux-64=12 gcc_impl_linux-aarch64=14 \
		sysroot_linux-64=$(GLIBC) sysroot_linux-aarch64=$(GLIBC)
	rm '$(TOOLS)'/lib/gcc/*/*/specs
	touch $@

# With the command line's features, the bindings reuse what they can of the binary's build.
$(BUILDS): build-%: $(TOOLS)/installed begin
	cd $(ROOT) && $(FOR_ARCH) cargo build --release --locked
	$(MAKE) -C ../bindings install-c wheel $(FOR_ARCH) FEATURES='--features reid-engine/default' \
		DESTDIR='$(STAGE)' PREFIX= WHEELS='$(DIST)/$*' MANYLINUX=manylinux_$(subst .,_,$(GLIBC))
	install -D -t '$(STAGE)/bin' '$(CROSS)/$(TRIPLE)/release/reid-engine'
	install -D -m 644 -t '$(STAGE)/share/doc/reid-engine' $(ROOT)/LICENSE
	install -m 644 $(ROOT)/weights/README.md '$(STAGE)/share/doc/reid-engine/starter-model.md'
	tar -czf '$(DIST)/$*/$(NAME).tar.gz' --sort=name --owner=0 --group=0 -C '$(CROSS)/stage' $(NAME)
	sed 's|@BASE@|$(BASE_$*)|' Dockerfile.in >'$(DIST)/$*/Dockerfile'

test: $(TESTS)

# The oldest Python that the wheel is for. NumPy needs libstdc++.
$(CROSS)/python-%/bin/python3:
	@$(call need,micromamba)
	$(CONDA_CREATE) '$(CROSS)/python-$*' --platform linux-$(subst x86_,,$*) --no-pyc python=3.10 libstdcxx

$(TESTS): test-%: $(CROSS)/python-%/bin/python3
	@$(call need,pkg-config) && $(if $(filter aarch64,$*),$(call need,qemu-aarch64),true)
	cd '$(DIST)' && sha256sum --check --quiet SHA256SUMS
	PYTHON='$(PYTHON)' tests/run '$(REID_ENGINE)' '$(DIST)/$*' '$(TOOLS)' '$<'
