# Every target sets up what it needs, in .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint test-install test-services test-llamacpp test-vllm bench bench-relay bench-reference bench-detection soak

demo: $(READY)
	$(BIN)/driftgate demo

test: $(READY)
	$(BIN)/pytest -q

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-install: $(READY)
	$(BIN)/pytest -q -m install

test-services: $(READY)
	$(BIN)/pytest -q -m services

test-llamacpp: $(READY)
	$(BIN)/pytest -v -s -m llamacpp

test-vllm: $(READY)
	$(BIN)/pytest -v -s -m vllm

bench: bench-relay bench-reference

bench-relay: $(READY)
	$(BIN)/python -m bench.relay

bench-reference: $(READY)
	$(BIN)/python -m bench.reference_cost

bench-detection: $(READY)
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m bench.detection

soak: $(READY)
	$(BIN)/python -m bench.soak

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("driftgate needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
