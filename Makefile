# Each target builds the environment it needs.
# h5py has no build for Python 3.15 yet, so the version in .python-version comes first.
PYTHON ?= $(shell for name in python$$(cat .python-version) python3; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null && echo $$name && break; done)
REQUIRE_PYTHON = @test -n "$(PYTHON)" || { echo "Python 3.14 is needed: make PYTHON=/path/to/python"; exit 1; }
BIN := .venv/bin
OLDEST := .venv-oldest
PYTEST := $(BIN)/pytest -n auto --dist worksteal -q

.PHONY: demo test test-ci test-slow lint lower-bounds

demo: .venv/installed
	$(BIN)/pfr run configs/pectin.toml --overwrite

test: .venv/installed
	$(PYTEST) -m "not slow"

# The slow tests that fit in CI's half hour.
test-ci: test
	$(PYTEST) -m slow -k "test_docs or exact_and_a_fault or kernel_examples or nuts or sparse_posterior"

test-slow: .venv/installed
	$(PYTEST) -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The oldest allowed release of every dependency.
lower-bounds: $(OLDEST)/installed
	$(OLDEST)/bin/pfr --help
	$(OLDEST)/bin/pfr demo $(OLDEST)/demo --overwrite
	$(OLDEST)/bin/pfr predict $(OLDEST)/demo/out/pectin/model.nc pfr_numpyro/datasets/data/pectin.csv > /dev/null

$(OLDEST)/installed: pyproject.toml
	$(REQUIRE_PYTHON)
	$(PYTHON) -m venv --clear $(OLDEST)
	sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\([^,"]*\).*/\1==\2/p' $< > $(OLDEST)/pins.txt
	$(OLDEST)/bin/pip install --quiet --no-compile --constraint $(OLDEST)/pins.txt --editable .
	touch $@

.venv/installed: pyproject.toml
	$(REQUIRE_PYTHON)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@
