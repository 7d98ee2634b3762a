PYTHON ?= python$(shell cat .python-version)
OUT ?= runs/demo
VENV := .venv
CONSTRAINTS := constraints.txt
BIN := $(VENV)/bin

.PHONY: install demo test test-slow test-oldest test-install lint

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml .python-version $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable '.[boost,cluster,dev]'
	$(BIN)/coldstart warm-up
	touch $@

demo: install
ifdef LOG
	$(BIN)/coldstart run "$$LOG" --out "$(OUT)" --overwrite
else
	$(BIN)/coldstart simulate --out "$(OUT)-simulated.parquet" --overwrite
	$(BIN)/coldstart run simulated="$(OUT)-simulated.parquet" --out "$(OUT)" --overwrite
	@echo "This data is simulated. For a real log: make demo LOG=path"
endif

test: install
	$(BIN)/pytest -m 'not slow'

# Clusters, whole processes, the real study and long simulations.
test-slow: install
	$(BIN)/pytest -m slow

# The lowest version of everything that pyproject.toml allows.
test-oldest: build/oldest.txt
	$(MAKE) test VENV=build/oldest CONSTRAINTS=$<

build/oldest.txt: pyproject.toml
	mkdir -p build
	grep -oE '"[a-z0-9-]+>=[0-9.]+' $< | grep -v setuptools | sed 's/"//; s/>=/==/' > $@

test-install: install
	$(BIN)/python scripts/check_install.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
