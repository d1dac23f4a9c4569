PYTHON ?= python3
BIN := .venv/bin
# The second major version of `tokenizers`, which `transformers` keeps out of the environment itself.
TOKENIZERS_1 := .venv/tokenizers-1
STDLIB = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
BENCH ?= $(patsubst benchmarks/bench_%.py,%,$(wildcard benchmarks/bench_*.py))

.PHONY: setup demo test bench
setup: .venv/complete

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/complete: .venv/core
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[all,test]'
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(TOKENIZERS_1) 'tokenizers>=1,<2'
	touch $@

demo: .venv/core
	$(BIN)/tokenloom prepare '$(STDLIB)/*.py' -o build/demo --tokenizer bytes
	$(BIN)/tokenloom info build/demo
	$(BIN)/tokenloom show build/demo --length 256 --set isolate=true

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --dist loadfile
	PYTHONPATH=$(TOKENIZERS_1) $(BIN)/pytest --quiet tests/tokenizing

bench: setup
	sh benchmarks/peers.sh
	@for name in $(BENCH); do $(BIN)/python benchmarks/bench_$$name.py || exit; done
