PYTHON ?= python3
# The development pin. Users may install any torch from 2.11 on.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# The package as it is installed, made of links, for tools that cannot follow an editable install.
VIEW := build/view
FOLDERS := bench cli decoding draft_models engine grammars server

.PHONY: install demo test lint view gpu-check clean

install: .venv/installed

.venv/installed: pyproject.toml setup.py $(wildcard engine/kernels/cpu/csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev,server,ray,parquet,plot]'
	touch $@

demo: install
	$(BIN)/python examples/extract.py

test: install
	$(BIN)/python -m pytest

view:
	rm -rf $(VIEW) && mkdir -p $(VIEW)/typedraft
	for path in sdk/*.py sdk/py.typed sdk/_[a-z]*/ $(FOLDERS); do ln -s ../../../$$path $(VIEW)/typedraft/; done

# Installs nothing and needs no network. $(PYTHON) must have the dependencies, pytest and CUDA.
gpu-check: view
	PYTHONPATH=$(CURDIR)/$(VIEW) $(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"'
	PYTHONPATH=$(CURDIR)/$(VIEW) TYPEDRAFT_GPU_CHECK=1 $(PYTHON) -m pytest tests/engine/test_gpu.py
	PYTHONPATH=$(CURDIR)/$(VIEW) $(PYTHON) -c 'from typedraft.cli.main import main; exit(main(["bench", "gpu"]))'

lint: install view
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=$(VIEW) $(BIN)/mypy -p typedraft
	MYPYPATH=$(VIEW) $(BIN)/mypy examples tests/sdk/typing_cases.py
	PYTHONPATH=$(VIEW) $(BIN)/lint-imports

clean:
	rm -rf build *.egg-info engine/kernels/cpu/*.so .venv/installed
