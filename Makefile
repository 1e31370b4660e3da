PYTHON ?= python3
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
BIN := .venv/bin
LINKS := .venv/links/inferlab
SHELL := bash -o pipefail
# Many images set this. Each process would then compile torch's modules anew, which takes longer than importing them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint links test-gpu gpu-wheels

run: .venv/installed
	$(BIN)/run +experiment=beam_sweep

# A file's tests share models and kernels, so each file stays on one worker. The slowest come first as they are.
test: lint
	$(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy | sed -E 's,^$(LINKS)/((engine|plugins)/),\1,; s,^$(LINKS)/,framework/,'
	PYTHONPATH=$(dir $(LINKS)) $(BIN)/lint-imports --no-cache

# Static tools cannot follow setuptools' package-dir, so these links lay the folders out as they are installed.
links: .venv/installed-dev
	@rm -rf $(LINKS) && mkdir -p $(LINKS)
	@for part in framework/* conf engine experiments plugins; do ln -s "$(CURDIR)/$$part" $(LINKS); done

# Uses the Python at hand, and no network: Qwen3-1.7B is its shape with random weights. ARGS are overrides.
test-gpu: export PYTHONPATH := $(CURDIR)/build/gpu:$(CURDIR)/tests$(PYTHONPATH:%=:%)
test-gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no CUDA GPU")'
	rm -rf build
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --target build/gpu . \
		$(wildcard wheels/*.whl)
	$(PYTHON) -m pytest tests/engine/core/test_cuda_kernels.py tests/engine/core/test_cuda_engine.py
	$(PYTHON) -m support.models build/qwen3-1.7b-shape
	$(PYTHON) benchmarks/gpu_beams.py build/qwen3-1.7b-shape
	$(PYTHON) benchmarks/catalog_search.py build/qwen3-1.7b-shape cuda
	@if $(PYTHON) -c 'import hydra' 2>/dev/null; then \
		for experiment in beam_sweep_qwen3 catalog_search; do \
			build/gpu/bin/run +experiment=$$experiment model=build/qwen3-1.7b-shape \
				engine.device=cuda engine.weights=random tracking.uri=null $(ARGS) || exit; \
		done; \
	else echo "The sweeps were left out, as they need Hydra: see make gpu-wheels."; fi

# Gathers in wheels/ what GPU images often lack, for `make test-gpu` on a machine with no network.
gpu-wheels:
	rm -rf wheels
	$(PYTHON) -m pip wheel --quiet --wheel-dir wheels --constraint constraints.txt --no-deps \
		hydra-core omegaconf 'antlr4-python3-runtime==4.9.*'
	$(PYTHON) -m pip download --quiet --dest wheels --constraint constraints.txt --only-binary :all: \
		--python-version $(GPU_PYTHON) --platform manylinux2014_$(GPU_ARCH) \
		--platform manylinux_2_28_$(GPU_ARCH) orjson pydantic

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14))' || \
		{ echo "The pins are for Python 3.11 to 3.14. Name one: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
