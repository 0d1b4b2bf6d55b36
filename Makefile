PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

.PHONY: run test quick lint benchmarks paper

run: $(VENV)/.installed
	$(BIN)/ccn run ihdp

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

quick: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m "not slow"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make benchmarks DATA=folder. causallib pins an older pandas, and only its data files are needed.
benchmarks: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[peers]"
	$(BIN)/pip install -q --no-deps causallib
	$(BIN)/python -m benchmarks $(if $(DATA),--data "$(DATA)")

# make paper QUICK=1 takes under half an hour.
paper: $(VENV)/.installed
	cd paper && PYTHONPATH="$(CURDIR)" $(BIN)/dvc repro report@$(if $(QUICK),quick,full)

# The pip that comes with Python 3.11 takes twice as long over these dependencies as the latest does.
$(VENV)/.torch:
	$(PYTHON) -m venv --upgrade-deps $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install -q -e .
	touch $@

# Without npm, the one test that needs Node is skipped.
$(VENV)/.installed-dev: pyproject.toml examples/node/package.json $(VENV)/.torch
	$(BIN)/pip install -q -e ".[dev]"
	if command -v npm >/dev/null; then npm install --silent --ignore-scripts --no-audit --no-fund --prefix examples/node; fi
	touch $@ $(VENV)/.installed
