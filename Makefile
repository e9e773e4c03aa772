# Any target makes .venv on first use. Pass flags on with ARGS, as in `make run ARGS="--family mma"`.
SUPPORTED = import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12), (3, 13)))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)
BIN = .venv/bin
LOWEST = .venv/lowest
LOWEST_TESTS = tests/cost_model tests/store/test_warm_start.py tests/store/logs tests/config tests/export \
	tests/release/test_stored_formats.py tests/analysis/test_report.py tests/cli/test_display.py \
	tests/dlboost/test_kernels.py tests/faults/test_devices.py tests/test_api.py tests/test_dependencies.py
# Without cached bytecode, each worker would compile our source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-lowest lint install pytorch ray

run: install
	$(BIN)/python run.py -p tensorcore -c gemm.json $(ARGS)

# Without work stealing, a few long tests leave one core idle at the end.
test: .venv/has-test
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

# The tests that lean most on our dependencies, on the lowest Python and releases that pyproject.toml allows.
test-lowest: .venv/has-lowest
	$(LOWEST)/bin/python -m pytest -n 2 $(LOWEST_TESTS) $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/has-package

# For the test of the operators' references. It stays off the path, or TVM would load it in every process.
pytorch: .venv/pytorch/torch

.venv/pytorch/torch: | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check -q --no-compile --target $(@D) torch==2.13.0

# For --runner ray. Without it, the tests on a real cluster are skipped.
ray: .venv/has-ray

$(BIN)/pip:
	$(if $(PYTHON),,$(error heron-tune needs Python 3.11 to 3.13; name one with PYTHON=/path/to/python))
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check -e .
	touch $@

# Each "name>=version" among the dependencies becomes the constraint name==version.
.venv/has-lowest: pyproject.toml setup.py | $(BIN)/pip
	python3.11 -m venv $(LOWEST)
	sed -nE 's/^    "([a-zA-Z0-9._-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/python -m pip install --disable-pip-version-check -q -c $(LOWEST)/constraints.txt -e '.[test]'
	touch $@

.venv/has-%: .venv/has-package
	$(BIN)/python -m pip install --disable-pip-version-check -q -e '.[$*]'
	touch $@
