PYTHON ?= python3
# Which versions of the dependencies to use: pinned, oldest or newest. Each has its own environment.
VERSIONS := pinned
ifeq ($(VERSIONS),pinned)
VENV := .venv
CONSTRAINTS := constraints.txt
else ifeq ($(VERSIONS),oldest)
VENV := .venv/oldest
CONSTRAINTS := constraints-oldest.txt
else ifeq ($(VERSIONS),newest)
VENV := .venv/newest
CONSTRAINTS :=
else
$(error VERSIONS must be pinned, oldest or newest, not "$(VERSIONS)")
endif
BIN := $(VENV)/bin
OCNN_2X := $(VENV)/ocnn-2.3.3
SPCONV := $(VENV)/spconv-2.3.8

.PHONY: demo test lint docs

demo: $(VENV)/.train
	$(BIN)/ocnn demo

# The tests start many processes, which are much quicker with bytecode.
test: export PYTHONDONTWRITEBYTECODE =
test: $(VENV)/.test $(OCNN_2X)/ocnn/__init__.py $(SPCONV)/.tried
	OCNN_2X_FOLDER=$(OCNN_2X) SPCONV_FOLDER=$(SPCONV) \
		$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# The tests compare with ocnn 2.3.3. It has this package's name, so it gets a folder of its own.
$(OCNN_2X)/ocnn/__init__.py: | $(BIN)/pip
	$(BIN)/pip install --no-deps --upgrade --target $(OCNN_2X) ocnn==2.3.3

# They also compare with the CPU build of spconv, where there is one.
$(SPCONV)/.tried: | $(BIN)/pip
	mkdir -p $(SPCONV)
	if [ "$$(uname -sm)" = "Linux x86_64" ] && $(BIN)/python -c 'import sys; exit(sys.version_info >= (3, 14))'; then \
		$(BIN)/pip install --no-deps --upgrade --target $(SPCONV) spconv==2.3.8 cumm==0.8.2 \
		pccm ccimport pybind11 ninja lark fire termcolor portalocker; fi
	touch $@

# Installs the extra of that name, so that each target fetches only what it needs.
$(VENV)/.%: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(BIN)/pip install $(addprefix -c ,$(CONSTRAINTS)) -e ".[$*]"
	touch $@
