PYTHON ?= python3.15
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 3 --dist worksteal
PACKAGED := pyproject.toml constraints.txt docker-compose.yml $(shell find sql connect-config -type f)

.PHONY: demo up down test test-slow lint bench drill install constraints

demo: up
	@$(BIN)/python -m examples.demo

# make up ARGS=--native
up: install
	@$(BIN)/tailbox up $(ARGS)

# make down ARGS=--delete-data
down: install
	@$(BIN)/tailbox down $(ARGS)

test: install
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: install
	$(PYTEST) -m slow $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: install
	@$(INSTALL) --group bench
	$(BIN)/python -m benchmarks $(ARGS)

drill: install
	$(BIN)/python -m drill $(ARGS)

install: .venv/installed

.venv/installed: $(PACKAGED) | $(BIN)/uv
	@echo "Installing tailbox into .venv"
	@$(INSTALL) --editable '.[django,opentelemetry,pydantic,sqlalchemy]' --group dev
	@touch $@

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --constraint constraints.txt uv

constraints: | $(BIN)/uv
	echo uv | $(BIN)/uv pip compile --quiet --upgrade --universal --no-header --no-annotate --all-extras \
		--python $(BIN)/python --group dev --group bench pyproject.toml - --output-file constraints.txt
