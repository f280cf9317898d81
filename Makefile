PYTHON ?= python3
BIN := .venv/bin
LAYERS := runtime actors adapters benchmarks cli

# An editable install links each file, so it is repeated when one is added or removed.
SOURCES := $(firstword $(shell find $(LAYERS) -type f ! -name '*.pyc' | sort | cksum))
INSTALL := $(BIN)/pip install --quiet --config-settings editable_mode=strict --editable

.PHONY: demo test lint format bench

demo: .venv/local-$(SOURCES)
	$(BIN)/sennit ask "What is the capital of France?" < /dev/null

# The tests start many processes, and without cached bytecode each would compile the package.
test: export PYTHONDONTWRITEBYTECODE :=
test: .venv/dev-$(SOURCES)
	$(BIN)/pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

lint: .venv/dev-$(SOURCES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict $(LAYERS:%=-p sennit.%)
	$(BIN)/lint-imports

format: .venv/dev-$(SOURCES)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: .venv/dev-$(SOURCES) .venv-peers/installed
	$(BIN)/sennit bench --peers .venv-peers/bin/python --check $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/local-$(SOURCES) .venv/dev-$(SOURCES): pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[$(firstword $(subst -, ,$(@F)))]'
	@rm -f .venv/$(firstword $(subst -, ,$(@F)))-*
	@touch $@

# Peers are never dependencies, so they get an environment of their own.
.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	@touch $@
