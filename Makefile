# Every target sets up what it needs, in .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
NO_DOWNLOADS := not (llamacpp or vllm or install or services)

.PHONY: demo test test-slow lint test-install test-services test-smoke test-llamacpp test-vllm bench bench-relay bench-reference bench-detection soak

demo: $(READY)
	$(BIN)/driftgate demo

test: $(READY)
	$(BIN)/pytest -q -n 3 -m 'not slow and $(NO_DOWNLOADS)'

test-slow: $(READY)
	$(BIN)/pytest -q -n 3 -m 'slow and $(NO_DOWNLOADS)'

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-install: $(READY)
	$(BIN)/pytest -q -m install

test-services: $(READY)
	$(BIN)/pytest -q -n 2 -m services

test-smoke: $(READY)
	$(BIN)/pytest -v -s -m llamacpp tests/real/test_llamacpp.py -k f32_against_f32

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
	$(BIN)/python -m bench.soak 120 1 --mode block --hold window --hold-seconds 1

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("driftgate needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
