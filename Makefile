PYTHON ?= python3
OUT ?= runs/demo
VENV := .venv
BIN := $(VENV)/bin

.PHONY: install demo test lint

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[boost,cluster,dev]'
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
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
