# Every target sets up the virtual environment that it needs.

PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
PEERS := .venv-peers
CORE := CMakeLists.txt $(wildcard csrc/*)

.PHONY: demo test test-peers lint format bench clean
.SECONDARY:

demo: $(VENV)/.built
	$(VENV)/bin/python examples/train_characters.py

test: $(VENV)/.built
	NEURALTYPES_BACKEND=native $(VENV)/bin/pytest
	NEURALTYPES_BACKEND=python $(VENV)/bin/pytest

test-peers: $(PEERS)/.built
	$(PEERS)/bin/pytest tests/peers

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

%/.requirements: pyproject.toml
	test -d $* || $(PYTHON) -m venv $*
	$*/bin/pip install --quiet 'pip>=25.1'
	$*/bin/pip install --quiet torch==$(TORCH) scikit-build-core pybind11 $(GROUPS)
	touch $@

%/.built: %/.requirements $(CORE)
	$*/bin/pip install --quiet --no-build-isolation --editable '.[graph,hub,lightning,onnx]' \
		-C build-dir=$*/build -C cmake.define.NEURALTYPES_WERROR=ON
	touch $@
