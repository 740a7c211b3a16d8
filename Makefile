PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test lint

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dali,dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/train_images.py

test: $(READY)
	$(BIN)/pytest -q -n 2

# mypy cannot follow the folder mapping of an editable install, so it reads a regular one.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lib build/installed
	$(BIN)/pip install --quiet --no-deps --target build/installed .
	MYPYPATH=build/installed $(BIN)/mypy -p headrace
