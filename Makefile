PYTHON ?= python3
BIN := .venv/bin
# The tests build their operator with these flags too, so that Go's cache serves both.
GO := GOFLAGS="-gcflags=all=-l -buildvcs=false" CGO_ENABLED=0 go
BY_FILE := --dist loadfile --no-loadscope-reorder
OF_THE_SERVER := tests/validation/test_changes.py tests/validation/test_operations.py tests/rewrite tests/storage tests/upgrade/execution/test_round_trips.py

.PHONY: example bytecode test test-oldest soak try-install lint generate constraints bench

example: .venv/.installed
	cd examples/widgets && { ../../$(BIN)/seatrial check old new --resources apps; test $$? -eq 1; }

# The tests start Seatrial thousands of times. An installed package has its bytecode, so this one gets it too.
bytecode: .venv/.installed-dev
	$(BIN)/python -m compileall -q src

test: bytecode
	$(BIN)/pytest -q -n 5 $(BY_FILE)

test-oldest: bytecode
	$(BIN)/pytest -q -n 3 $(BY_FILE) --seatrial-kube-version 1.25 $(OF_THE_SERVER)

# `make soak FAULTS=200 SEED=7` runs fewer, from another seed.
soak: bytecode
	$(BIN)/python -m tests.soak

try-install:
	PYTHON=$(PYTHON) tools/try-install

generate: .venv/.installed-dev
	$(BIN)/python tools/generate.py
	$(BIN)/python -m tests.support.schemas

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd tests/operator && test -z "$$(gofmt -l .)" && $(GO) vet -trimpath .

# `make bench ONLY=check` runs benchmarks/bench_check.py alone.
ONLY ?= *
bench: bytecode
	@status=0; for file in benchmarks/bench_$(ONLY).py; do \
		$(BIN)/python -m benchmarks.$$(basename $$file .py) || status=1; done; exit $$status

# Installs the newest packages that pyproject.toml allows, and pins them.
constraints:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable; } > .venv/constraints.txt
	mv .venv/constraints.txt constraints.txt

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
