PYTHON ?= python3
# The development pin. Users may install any torch from 2.11 on.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# The package as it is installed, made of links, for tools that cannot follow an editable install.
VIEW := build/view
FOLDERS := bench decoding draft_models engine grammars server

.PHONY: install demo test lint clean

install: .venv/installed

.venv/installed: pyproject.toml setup.py $(wildcard engine/kernels/csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/extract.py

test: install
	$(BIN)/python -m pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(VIEW) && mkdir -p $(VIEW)/typedraft
	for path in sdk/*.py sdk/py.typed $(FOLDERS); do ln -s ../../../$$path $(VIEW)/typedraft/; done
	MYPYPATH=$(VIEW) $(BIN)/mypy -p typedraft
	MYPYPATH=$(VIEW) $(BIN)/mypy examples tests/typing_cases.py
	PYTHONPATH=$(VIEW) $(BIN)/lint-imports

clean:
	rm -rf build *.egg-info engine/kernels/*.so .venv/installed
