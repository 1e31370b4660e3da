NAMED_PYTHON := $(PYTHON)
PYTHON ?= python3
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
GPU_IMAGE ?= build/gpu-image
GPU_CHECK := PYTHONPATH="$(CURDIR)/tests$${PYTHONPATH:+:$$PYTHONPATH}"
BIN := .venv/bin
INSTALL := $(BIN)/pip install --no-compile
LINKS := .venv/links/inferlab
CHECK_PYTHON := @$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14))' || \
	{ echo "The pins are for Python 3.11 to 3.14. Name one: make PYTHON=python3.12" >&2; exit 1; }
SHELL := bash -o pipefail
# Many images set this. Each process would then compile torch's modules anew, which takes longer than importing them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run lean check test lean-then-pytest pytest lint links test-gpu rehearse-gpu gpu-wheels gpu-image

run: .venv/installed
	$(BIN)/run +experiment=beam_sweep

# For measuring a remote server: all dependencies but those that only the built-in engine needs.
lean: .venv-lean/installed

# The quick part of `make test`: it leaves out the engine's tests, whole sweeps, long simulations and what needs a model.
check: links
	$(MAKE) --jobs 2 --old-file links lint pytest TESTS='tests/docs tests/framework tests/plugins -m "not model and not slow"'

# Two jobs at a time, as pip and the linters use only one core each.
test:
	$(MAKE) --jobs 2 lint lean-then-pytest

# Both installs of the project write its egg-info, so the lean one waits for the other.
lean-then-pytest: .venv-lean/dependencies .venv/installed-dev
	$(MAKE) lean
	$(MAKE) pytest

# A file's tests share models and kernels, so each file stays on one worker. The slowest come first as they are.
pytest: .venv/installed-dev
	$(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(TESTS)

lint: links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy | sed -E 's,^$(LINKS)/((engine|plugins)/),\1,; s,^$(LINKS)/,framework/,'
	PYTHONPATH=$(dir $(LINKS)) $(BIN)/lint-imports --no-cache

# Static tools cannot follow setuptools' package-dir, so these links lay the folders out as they are installed.
links: .venv/installed-dev
	@rm -rf $(LINKS) && mkdir -p $(LINKS)
	@for part in framework/* conf engine experiments plugins; do ln -s "$(CURDIR)/$$part" $(LINKS); done

# Uses the Python at hand, and no network. STAGES chooses among the stages, and ARGS are the sweeps' overrides.
test-gpu:
	@$(GPU_CHECK) $(PYTHON) -m gpu_check $(STAGES) $(MINUTES:%=--minutes %) --overrides $(ARGS)

# The same on a CPU with tiny models: in the project's environment, or with the PYTHON that is named.
rehearse-gpu: $(if $(NAMED_PYTHON),,.venv/installed-dev)
	@$(GPU_CHECK) $(or $(NAMED_PYTHON),$(BIN)/python) -m gpu_check $(STAGES) --rehearse --overrides $(ARGS)

# Gathers in wheels/ what GPU images often lack, for `make test-gpu` on a machine with no network.
gpu-wheels:
	$(GPU_CHECK) $(PYTHON) -m gpu_check.wheels $(GPU_PYTHON) $(GPU_ARCH)

# An environment like a GPU image's, to rehearse in. It takes 5 GB.
gpu-image:
	@$(PYTHON) -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(GPU_PYTHON)")' || \
		{ echo "The image has Python $(GPU_PYTHON). Name it: make $@ PYTHON=python$(GPU_PYTHON)" >&2; exit 1; }
	$(PYTHON) -m venv $(GPU_IMAGE)
	$(GPU_IMAGE)/bin/pip install --quiet --no-compile --requirement tests/gpu_check/image.txt

.venv/installed-dev: EXTRAS := [dev]
.venv/installed .venv/installed-dev: pyproject.toml constraints.txt
	$(CHECK_PYTHON)
	$(PYTHON) -m venv .venv
	$(INSTALL) --quiet --constraint constraints.txt --editable '.$(EXTRAS)'
	touch .venv/installed $@

.venv-lean/dependencies: pyproject.toml constraints.txt
	$(CHECK_PYTHON)
	$(PYTHON) -m venv .venv-lean
	$(PYTHON) -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' | \
		grep -vE '^(safetensors|torch|transformers)\b' > $@.txt
	.venv-lean/bin/pip install --quiet --no-compile --constraint constraints.txt --requirement $@.txt
	touch $@

.venv-lean/installed: .venv-lean/dependencies
	.venv-lean/bin/pip install --quiet --no-deps --editable .
	touch $@
