PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

run: .venv/installed
	$(BIN)/run +experiment=beam_sweep

test: lint
	$(BIN)/pytest

# mypy and the import rules cannot follow setuptools' package-dir, so they read a copy laid out as installed.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	tree=$$(mktemp -d) && trap 'rm -r $$tree' EXIT && \
	cp -R framework $$tree/inferlab && cp -R conf engine experiments plugins $$tree/inferlab && \
	MYPYPATH=$$tree $(BIN)/mypy -p inferlab && PYTHONPATH=$$tree $(BIN)/lint-imports --no-cache

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
