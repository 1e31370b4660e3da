PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint test-gpu

run: .venv/installed
	$(BIN)/run +experiment=beam_sweep

test: lint
	$(BIN)/pytest

# mypy and the import rules cannot follow setuptools' package-dir, so they read a copy laid out as installed.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	tree=$$(mktemp -d) && trap 'rm -r $$tree' EXIT && \
	cp -R framework $$tree/inferlab && cp -R conf engine experiments plugins $$tree/inferlab && \
	MYPYPATH=$$tree $(BIN)/mypy -p inferlab && PYTHONPATH=$$tree $(BIN)/lint-imports --no-cache

# Uses the Python at hand, and no network: Qwen3-1.7B is its shape with random weights. ARGS are overrides.
test-gpu: export PYTHONPATH := $(CURDIR)/build/gpu:$(CURDIR)/tests$(PYTHONPATH:%=:%)
test-gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no CUDA GPU")'
	rm -rf build
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --target build/gpu .
	$(PYTHON) -m pytest tests/engine/core/test_cuda_kernels.py tests/engine/core/test_cuda_engine.py
	$(PYTHON) -m support.models build/qwen3-1.7b-shape
	build/gpu/bin/run +experiment=beam_sweep_qwen3 model=build/qwen3-1.7b-shape \
		engine.device=cuda engine.weights=random tracking.uri=null $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
