# The C library and the Python wheel. NVCC, REID_CUDA_ARCHS and CARGO_BUILD_TARGET are read from the environment.
# With an empty PREFIX, the files work wherever DESTDIR is moved to.
PREFIX ?= /usr/local
PYTHON ?= python3
# Add --no-default-features to leave out the starter model.
FEATURES ?=
# A tag, such as manylinux_2_28, that the wheel must meet. Without one it gets the oldest that it does meet.
MANYLINUX ?=

ROOT := $(abspath ..)
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),$(ROOT)/target))
BUILT := $(abspath $(TARGET)/$(CARGO_BUILD_TARGET)/release)
WHEELS := $(TARGET)/wheels
BIN := $(ROOT)/.venv/bin
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' $(ROOT)/Cargo.toml)
LIB := $(DESTDIR)$(PREFIX)/lib
PRINT_HEADER := cargo run --quiet --locked --profile header -p reid-header
export REID_ENGINE := $(TARGET)/release/reid-engine
PYTHON_SOURCES := $(CURDIR)/python $(ROOT)/examples

.PHONY: c install-c wheel install-python header command-line test test-c test-python lint

c:
	cargo build --release --locked -p reid-c $(FEATURES)

install-c: c
	install -d "$(LIB)/pkgconfig" "$(DESTDIR)$(PREFIX)/include"
	install -m 644 c/include/reid.h "$(DESTDIR)$(PREFIX)/include"
	install -m 644 "$(BUILT)/libreid.a" "$(LIB)"
	install -m 755 "$(BUILT)/libreid.so" "$(LIB)/libreid.so.0"
	ln -sf libreid.so.0 "$(LIB)/libreid.so"
	sed 's|@PREFIX@|$(or $(PREFIX),$${pcfiledir}/../..)|; s|@VERSION@|$(VERSION)|' c/reid.pc.in \
		> "$(LIB)/pkgconfig/reid.pc"

$(TARGET)/maturin/bin/maturin:
	$(PYTHON) -m venv "$(TARGET)/maturin"
	"$(TARGET)/maturin/bin/pip" install --quiet --disable-pip-version-check 'maturin>=1.9,<2'

wheel: $(TARGET)/maturin/bin/maturin
	rm -f "$(WHEELS)"/reid_engine-*.whl
	cd python && $< build --release --locked --out "$(WHEELS)" $(MANYLINUX:%=--compatibility %) $(FEATURES)

install-python: wheel
	$(PYTHON) -m pip install "$(WHEELS)"/reid_engine-*.whl
	$(PYTHON) -m pip install --quiet --force-reinstall --no-deps "$(WHEELS)"/reid_engine-*.whl

header:
	$(PRINT_HEADER) > "$(TARGET)/reid.h"
	mv "$(TARGET)/reid.h" c/include/reid.h

# Both are installed in a scratch folder and tested from there, on a GPU too if there is one. With the wheel's
# features, the C library shares its build.
test: test-c test-python
test-c: FEATURES := -p reid-python --features reid-engine/default
test-python: FEATURES := --features reid-engine/default

command-line:
	$(MAKE) -C .. build-tests

test-c: command-line
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && \
	$(MAKE) install-c PREFIX="$$scratch" FEATURES='$(FEATURES)' && c/tests/run "$$scratch"

test-python: command-line wheel | $(BIN)/pytest
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && cd "$$scratch" && \
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --target . "$(WHEELS)"/reid_engine-*.whl && \
	$(BIN)/python -m pytest -q -p no:cacheprovider $(CURDIR)/python/tests

$(BIN)/pytest:
	$(MAKE) -C .. setup

lint: | $(BIN)/pytest
	$(PRINT_HEADER) | diff c/include/reid.h - || { echo "run \`make -C bindings header\`"; false; }
	cd python && $(BIN)/ruff check --config $(ROOT)/python/pyproject.toml --target-version py310 $(PYTHON_SOURCES)
	cd python && $(BIN)/ruff format --check --config $(ROOT)/python/pyproject.toml $(PYTHON_SOURCES)
	cd python && $(BIN)/mypy --config-file $(ROOT)/python/pyproject.toml reid_engine
