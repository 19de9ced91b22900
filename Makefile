PYTHON ?= python3
VENV ?= .venv
# The version that the CPU tests run on. For a GPU, name a CUDA build or install one into $(VENV) first.
TORCH ?= torch==2.13.0
# Only for a torch that brings no Triton of its own.
TRITON ?= triton==3.6.0; sys_platform == 'linux'
ENVS ?= .venvs
BIN := $(VENV)/bin
# Most installed modules are never imported, so each is compiled on first use, and kept.
INSTALL := $(BIN)/pip install --quiet --no-compile
# uv installs the hundred packages of the tests several times faster than pip.
INSTALL_DEV := $(BIN)/uv pip install --quiet --python $(BIN)/python
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-cpu lint test-gpu test-slow test-integrations

demo: $(VENV)/.installed
	$(BIN)/fp4rl demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

# mypy uses one core for up to a minute, so the tests start beside it.
test: $(VENV)/.installed-dev
	$(MAKE) --no-print-directory -j 2 lint test-cpu

# A file stays with one worker, so that its fixtures and imports are paid for once. tests/conftest.py sets the order.
test-cpu: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "not gpu and not slow"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -c "import torch; assert torch.cuda.get_device_capability() >= (8, 0), 'needs an A100 or later'"
	$(BIN)/pytest -n 8 -m gpu

# reasoning-gym builds its dependencies from source, which takes longer than its tests.
test-slow: $(VENV)/.installed-dev
	$(INSTALL) -e ".[gym]"
	$(BIN)/pytest -m slow

# Each folder's script builds its own environment under $(ENVS), and tests against the real outside program.
test-integrations: $(addprefix test-with-,$(notdir $(patsubst %/run,%,$(wildcard tests/outside/*/run))))

test-with-%:
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" sh tests/outside/$*/run "$(abspath $(ENVS))/$*"

# pip installs torch, so that its configuration chooses the build.
$(VENV)/.installed-torch:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -c "import torch" 2>/dev/null || $(INSTALL) "$(TORCH)"
	touch $@

$(VENV)/.installed: $(VENV)/.installed-torch pyproject.toml
	$(INSTALL) -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed-torch pyproject.toml
	$(INSTALL) uv
	$(BIN)/python -c "import triton" 2>/dev/null || $(INSTALL_DEV) "$(TRITON)"
	$(INSTALL_DEV) -e ".[dev]"
	touch $@
