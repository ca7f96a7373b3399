PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test export notebooks lab
install: .venv/.installed

.venv/.installed: settings.ini setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/webvision run demo

# pytest also runs every notebook and checks that the export is in sync.
test: install
	$(BIN)/ruff check nbs tests setup.py
	$(BIN)/ruff format --check nbs tests setup.py
	$(BIN)/ruff check --select F webvision_nb
	$(BIN)/mypy
	$(BIN)/pytest

# nbdev leaves the modules of deleted notebooks behind, so the old export goes first.
export: install
	find webvision_nb -name '*.py' -delete
	$(BIN)/nbdev-export

# Refresh the outputs that the notebooks are committed with.
notebooks: export
	$(BIN)/python tests/notebook_tools.py
	$(BIN)/nbdev-clean

lab: install
	$(BIN)/jupyter lab nbs
