# Every target sets up the virtual environment that it needs.

PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
PEERS := .venv-peers
SANITIZED := .venv-sanitized
CHECKER_TESTS := tests/types tests/checking
CORE := CMakeLists.txt $(wildcard csrc/*)

.PHONY: demo test test-peers test-install test-sanitized test-version lint format bench clean
.SECONDARY:

demo: $(VENV)/.built
	$(VENV)/bin/python examples/train_characters.py

test: $(VENV)/.built
	NEURALTYPES_BACKEND=native $(VENV)/bin/pytest
	NEURALTYPES_BACKEND=native $(VENV)/bin/pytest -p public_getters $(CHECKER_TESTS)
	NEURALTYPES_BACKEND=python $(VENV)/bin/pytest

test-peers: $(PEERS)/.built
	$(PEERS)/bin/pytest tests/peers

test-install: $(VENV)/.built
	$(VENV)/bin/pytest tests/install

# Python's own allocator would hide a use after free. The interpreter and torch leak at exit by design,
# so tests/checking/test_leaks.py looks for leaks instead.
test-sanitized: $(SANITIZED)/.built
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc NEURALTYPES_BACKEND=native \
	$(SANITIZED)/bin/pytest --capture=sys $(CHECKER_TESTS)

# For example: make test-version PYTHON=python3.10 TORCH=2.6.0
test-version:
	$(MAKE) test VENV=.venv-$$($(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')-torch-$(TORCH)

lint: $(VENV)/.built
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/stubtest neuraltypes._native
	$(VENV)/bin/lint-imports
	$(VENV)/bin/clang-format --dry-run --Werror csrc/*

format: $(VENV)/.built
	$(VENV)/bin/ruff check --fix-only
	$(VENV)/bin/ruff format
	$(VENV)/bin/clang-format -i csrc/*

# ONLY='nests|reference' measures the cases whose names match.
bench: $(PEERS)/.built
	$(PEERS)/bin/python -m benchmarks '$(ONLY)'

clean:
	rm -rf .venv* build dist

$(VENV)/.requirements: GROUPS = --group test --group lint
$(PEERS)/.requirements: GROUPS = --group peers
$(SANITIZED)/.requirements: GROUPS = --group test
$(SANITIZED)/.built: BUILD = -C cmake.build-type=RelWithDebInfo \
	-C cmake.define.CMAKE_CXX_FLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"

%/.requirements: pyproject.toml
	test -d $* || $(PYTHON) -m venv $*
	$*/bin/pip install --quiet 'pip>=25.1'
	$*/bin/pip install --quiet torch==$(TORCH) scikit-build-core pybind11 $(GROUPS)
	touch $@

%/.built: %/.requirements $(CORE)
	$*/bin/pip install --quiet --no-build-isolation --editable '.[graph,hub,lightning,onnx]' \
		-C build-dir=$*/build -C cmake.define.NEURALTYPES_WERROR=ON $(BUILD)
	touch $@
