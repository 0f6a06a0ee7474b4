PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --constraint constraints.txt --editable

.PHONY: demo test lint install

demo: .venv/installed-calibrate
	$(BIN)/simref demo

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed-dev

.venv/installed-calibrate: .venv/created pyproject.toml constraints.txt
	$(PIP_INSTALL) ".[calibrate]"
	touch $@

# The dev extra includes the calibrate extra.
.venv/installed-dev: .venv/created pyproject.toml constraints.txt
	$(PIP_INSTALL) ".[dev]"
	touch $@ .venv/installed-calibrate

define PYTHON_MISSING_MESSAGE
simref needs Python $(PYTHON_VERSION), but "$(PYTHON)" is missing, does not run, or is older.
Install it in one of these ways, and run make again:
    pyenv install $(PYTHON_VERSION)        (also if pyenv has a shim of that name, but not the version)
    uv python install $(PYTHON_VERSION)
    from https://www.python.org/downloads/ or your package manager
Or name an interpreter that you have:
    make $(MAKECMDGOALS) PYTHON=/path/to/python$(PYTHON_VERSION)
endef

# The check runs the interpreter, because a pyenv shim is on PATH even when its version is not installed.
.venv/created: export MESSAGE = $(PYTHON_MISSING_MESSAGE)
.venv/created: .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(PYTHON_VERSION)".split("."))))' \
		|| { echo "$$MESSAGE" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv
	touch $@
