PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# On a GPU, DALI's build must match torch's major version of CUDA. Without one, either build works.
DALI_EXTRA := import torch; cuda = torch.cuda.is_available() and torch.version.cuda or ""; \
	print("dali-cuda13" if cuda.startswith("13.") else "dali")

.PHONY: demo test lint

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	extra=$$($(BIN)/python -c '$(DALI_EXTRA)') && $(BIN)/pip install --quiet --editable ".[$$extra]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/train_images.py

test: $(READY)
	$(BIN)/pytest -q -n 2

# mypy and import-linter cannot follow an editable install's folder mapping, so they read a copy.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lib build/installed
	$(BIN)/pip install --quiet --no-deps --target build/installed .
	MYPYPATH=build/installed $(BIN)/mypy -p headrace
	PYTHONPATH=build/installed $(BIN)/lint-imports --no-cache
