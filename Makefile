PYTHON_VERSION := $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

# Python arguments that succeed only in the required version.
CHECK_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")'
# Every directory of PATH is searched, because a pyenv shim that fails can hide a working interpreter.
FIND_PYTHON = IFS=:; \
	for candidate in "$(PYTHON)" \
		$$(for name in python$(PYTHON_VERSION) python3; do printf "%s/$$name:" $$PATH; done) \
		"$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/$(PYTHON_VERSION)*/bin/python \
		"$$(uv python find --system $(PYTHON_VERSION) 2>/dev/null)"; do \
		if "$$candidate" $(CHECK_VERSION) 2>/dev/null && "$$candidate" -c 'import ensurepip' 2>/dev/null; \
		then echo "$$candidate"; break; fi; \
	done
MISSING_PYTHON := Install Python $(PYTHON_VERSION) with its venv module (from python.org, or with \
	`uv python install $(PYTHON_VERSION)`), or pass PYTHON=/path/to/python$(PYTHON_VERSION)

.PHONY: demo test test-quick test-long lint docs benchmark venv

demo: $(VENV)/.installed
	$(BIN)/dpjax fit dpjax/datasets/faithful.csv --out out/faithful --overwrite

# mypy uses one core for minutes, so the tests run at the same time.
test: $(VENV)/.installed-dev
	$(MAKE) --no-print-directory --jobs 2 --keep-going lint test-quick

test-quick: $(VENV)/.installed-dev
	$(PYTEST)

test-long: $(VENV)/.installed-dev
	$(PYTEST) -m long

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-docs
	$(BIN)/zensical build --strict --clean

benchmark: $(VENV)/.installed-dev
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks

venv: $(VENV)/pyvenv.cfg

# An environment that is missing, broken or of another version is created again.
ifneq ($(shell $(BIN)/python $(CHECK_VERSION) 2>/dev/null && echo valid),valid)
.PHONY: $(VENV)/pyvenv.cfg
# Only the default directory is cleared: another one may hold the user's own files.
ifneq ($(and $(filter-out .venv,$(VENV)),$(wildcard $(VENV)/*)),)
$(error VENV=$(VENV) is not a Python $(PYTHON_VERSION) environment. Delete it, or choose another)
endif
endif

$(VENV)/pyvenv.cfg:
	"$(or $(shell $(FIND_PYTHON)),$(error $(MISSING_PYTHON)))" -m venv --clear $(VENV)

# An environment that uv created has no pip.
$(VENV)/.installed $(VENV)/.installed-dev $(VENV)/.installed-docs: pyproject.toml $(VENV)/pyvenv.cfg
	@test -x $(BIN)/pip3 || $(BIN)/python -m ensurepip
	$(BIN)/python -m pip install --quiet --editable '.$(if $(filter %-dev,$@),[dev])$(if $(filter %-docs,$@),[docs])'
	touch $@
