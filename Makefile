PYTHON ?= python3
# The development pin. Users may install any torch that pyproject.toml allows.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# The package as it is installed, made of links, for tools that cannot follow an editable install.
VIEW := build/view
KIT ?= gpu-kit
REPORT ?= gpu-report.txt
EXTRAS := dev,server,ray,parquet,plot,mcp,files,ocr,pandas,learn,vision,langchain,pydantic-ai
FOLDERS := bench cli decoding draft_models engine grammars server

.PHONY: install demo test test-slow wheel docs lint view gpu-kit gpu-check clean

install: .venv/installed

SOURCES := pyproject.toml setup.py $(wildcard engine/kernels/cpu/csrc/*)
# Python compiles and keeps a module when it is first imported, and most of torch's never are.
PIP := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.venv/base:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) '$(TORCH)'
	touch $@

.venv/installed: .venv/base $(SOURCES)
	$(PIP) --editable '.[$(EXTRAS)]'
	$(MAKE) --no-print-directory view
	touch $@ .venv/demo

# No extras, and only the kernels that this machine runs best.
.venv/demo: .venv/base $(SOURCES)
	TYPEDRAFT_BUILD=native $(PIP) --editable .
	touch $@

demo: .venv/demo
	$(BIN)/python examples/demo.py

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m "not slow" -n 2 --dist worksteal

test-slow: install
	$(BIN)/python -m pytest -m slow

# Holds the kernels for every instruction set, so it installs where there is no compiler.
wheel: install
	rm -rf build/wheel
	TYPEDRAFT_REQUIRE_KERNELS=1 $(BIN)/python -m build --no-isolation --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/auditwheel repair --wheel-dir dist build/wheel/*.whl

docs: install
	$(BIN)/python tools/api_reference.py > docs/api.md
	$(BIN)/python tools/signatures.py > sdk/_signatures.new && mv sdk/_signatures.new sdk/_signatures.py

view:
	rm -rf $(VIEW) && mkdir -p $(VIEW)/typedraft
	for path in sdk/*.py sdk/py.typed sdk/_[a-z]*/ $(FOLDERS); do ln -s ../../../$$path $(VIEW)/typedraft/; done

# Gathers what gpu-check needs beside torch and triton. FOR=3.12 names the other machine's Python.
gpu-kit:
	$(PYTHON) tools/gpu_check.py gather $(KIT) $(FOR:%=--python %)

# Installs nothing and needs no network.
gpu-check: view
	$(PYTHON) tools/gpu_check.py run $(KIT) $(REPORT)

lint: install view
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p typedraft
	$(BIN)/mypy examples tools tests/sdk/typing_cases.py
	PYTHONPATH=$(VIEW) $(BIN)/lint-imports

clean:
	rm -rf build *.egg-info engine/kernels/cpu/*.so .venv/installed .venv/demo
