PYTHON ?= python3
BIN := .venv/bin

.PHONY: example test lint bench

example: .venv/.installed
	cd examples/widgets && { ../../$(BIN)/seatrial check old new --resources apps; test $$? -eq 1; }

test: .venv/.installed-dev
	$(BIN)/pytest -q -n 3 --dist loadfile

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench ONLY=check` runs benchmarks/bench_check.py alone.
ONLY ?= *
bench: .venv/.installed-dev
	@status=0; for file in benchmarks/bench_$(ONLY).py; do \
		$(BIN)/python -m benchmarks.$$(basename $$file .py) || status=1; done; exit $$status

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
