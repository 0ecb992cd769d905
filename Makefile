# Every target sets up the virtual environment that it needs. uv installs them, so they share one copy of torch.

PYTHON ?= $(file < .python-version)
TORCH ?= 2.16.0
VENV ?= .venv
DEMO := .venv-demo
OLDEST := .venv-oldest
PEERS := .venv-peers
SANITIZED := .venv-sanitized
UV := .venv-uv/bin/uv
PYTEST := pytest --numprocesses=2 --dist=worksteal
CHECKER_TESTS := tests/types tests/checking tests/verdicts
WALK_TESTS := $(CHECKER_TESTS) tests/runtime/test_modes.py tests/runtime/test_functional.py tests/distributed/test_dtensor.py
CORE := CMakeLists.txt $(wildcard csrc/*)
EXTRAS := --all-extras

.PHONY: demo test test-peers test-install test-sanitized test-version test-oldest lint format docs bench zoo clean
.SECONDARY:

# Two workers already fill two cores, and torch's own threads would only wait for each other.
test test-peers test-sanitized: export OMP_NUM_THREADS = 1

demo: $(DEMO)/.built
	$(DEMO)/bin/python examples/train_characters.py

# Only the tests that depend on how a call is checked run again, through the public getters and in pure Python.
test: $(VENV)/.built
	NEURALTYPES_BACKEND=native $(VENV)/bin/$(PYTEST)
	NEURALTYPES_BACKEND=native $(VENV)/bin/$(PYTEST) -p public_getters $(WALK_TESTS)
	NEURALTYPES_BACKEND=python $(VENV)/bin/$(PYTEST) $(WALK_TESTS)

test-peers: $(PEERS)/.built $(PEERS)/.jaxtyping-packages
	$(PEERS)/bin/$(PYTEST) --dist=loadfile tests/peers

test-install: $(VENV)/.built
	$(VENV)/bin/pytest tests/install

# Python's own allocator would hide a use after free. The interpreter and torch leak at exit by design,
# so tests/checking/test_leaks.py looks for leaks instead.
test-sanitized: $(SANITIZED)/.built
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc NEURALTYPES_BACKEND=native \
	$(SANITIZED)/bin/$(PYTEST) --capture=sys $(CHECKER_TESTS)

# For example: make test-version PYTHON=3.14 TORCH=2.13.0
test-version:
	$(MAKE) test VENV=.venv-$(PYTHON)-torch-$(TORCH)

# The oldest release of each dependency that pyproject.toml allows.
test-oldest:
	$(MAKE) $(OLDEST)/.built VENV=$(OLDEST)
	$(UV) pip install --quiet --python $(OLDEST) --compile-bytecode --upgrade --resolution lowest-direct \
		--requirements pyproject.toml --all-extras
	$(MAKE) test VENV=$(OLDEST)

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

# A broken link or a malformed docstring fails the build. Open build/docs/index.html.
docs: $(VENV)/.built
	$(VENV)/bin/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

# ONLY='nests|reference' measures the cases whose names match.
bench: $(PEERS)/.built $(PEERS)/.jaxtyping-packages
	$(PEERS)/bin/python -m benchmarks '$(ONLY)'
	$(if $(ONLY),,$(MAKE) --no-print-directory zoo)

zoo: $(PEERS)/.built
	$(PEERS)/bin/python -m benchmarks.zoo

clean:
	rm -rf .venv* build dist

$(VENV)/.requirements: GROUPS = --group test --group lint --group docs
$(PEERS)/.requirements: GROUPS = --group peers
# NeMo 3.0 needs TorchScript, which torch 2.16 has dropped.
$(PEERS)/.requirements: TORCH = 2.15.0
$(SANITIZED)/.requirements: GROUPS = --group test
$(DEMO)/.requirements: EXTRAS =
$(SANITIZED)/.built: BUILD = -C cmake.build-type=RelWithDebInfo \
	-C cmake.define.CMAKE_CXX_FLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"

$(UV):
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

%/.requirements: pyproject.toml | $(UV)
	test -d $* || $(UV) venv --quiet --relocatable --python $(PYTHON) $*
	$(UV) pip install --quiet --python $* --compile-bytecode torch==$(TORCH) \
		--requirements pyproject.toml $(EXTRAS) --group build $(GROUPS)
	touch $@

%/.jaxtyping-packages: %/.requirements
	$(UV) pip install --quiet --python $* --no-deps --group jaxtyping-packages
	touch $@

%/.built: %/.requirements $(CORE)
	$(UV) pip install --quiet --python $* --no-deps --no-build-isolation --reinstall --editable . \
		-C build-dir=$*/build -C cmake.define.NEURALTYPES_WERROR=ON $(BUILD)
	touch $@
