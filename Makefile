PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin

# The first interpreter of that version, unless PYTHON=... names one. `python3` is often a later release.
VERSION_CHECK := import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))
PYTHON ?= $(shell \
	for python in python$(PYTHON_VERSION) python3 "$$(uv python find $(PYTHON_VERSION) 2>/dev/null)"; do \
		"$$python" -c '$(VERSION_CHECK)' 2>/dev/null && echo "$$python" && break; \
	done)
define create_environment
	@"$(PYTHON)" -c '$(VERSION_CHECK)' 2>/dev/null || { \
		echo "Boxwright needs Python $(PYTHON_VERSION), which was not found. Install it with: uv python install $(PYTHON_VERSION)" >&2; \
		echo "To get uv, see https://docs.astral.sh/uv/. To name an interpreter, add PYTHON=/path/to/python." >&2; \
		exit 1; }
	"$(PYTHON)" -m venv --clear $(@D)
endef

# Packages are installed without bytecode, so every process would compile PyTorch again if Python could not cache it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-quick lint

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py runs/demo.jpg

test: .venv/installed
	$(BIN)/python -m pytest

test-all: .venv/installed
	$(BIN)/python -m pytest -m ""

test-quick: .venv/installed
	$(BIN)/python -m pytest -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/pyvenv.cfg .venv-demo/pyvenv.cfg: .python-version
	$(create_environment)

.venv/installed: .venv/pyvenv.cfg pyproject.toml
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@

# The base install, without PyTorch. scikit-image is there only for its photos.
.venv-demo/installed: .venv-demo/pyvenv.cfg pyproject.toml
	.venv-demo/bin/python -m pip install --quiet --editable .
	.venv-demo/bin/python -m pip install --quiet --no-deps scikit-image
	touch $@
