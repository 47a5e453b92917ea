# Any Python that starts; it finds or downloads the project's. The search runs outside the checkout,
# where .python-version cannot make a pyenv shim fail.
PYTHON ?= $(shell cd .. && for name in python3 python3.15 python3.14 python; do \
	$$name -c 'import sys; assert sys.version_info >= (3, 10); print(sys.executable)' \
	2>/dev/null && break; done)
COMPILER := $(if $(filter default,$(origin CXX)),c++,$(CXX))
VENV ?= .venv
# Which faiss to install: gpu where Meta has a build for this machine and a GPU answers.
FAISS ?= $(shell [ "$$(uname -sm)" = "Linux x86_64" ] && nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
# Where the tools are. Set BIN to use an environment that is already installed.
BIN ?= $(VENV)/bin
INSTALLED := $(if $(filter $(VENV)/bin,$(BIN)),$(VENV)/.installed)
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: install demo test lint bench gpu-check

install: $(INSTALLED)

# Missing if the environment's base interpreter was uninstalled.
$(VENV)/bin/python:

$(VENV)/.installed: pyproject.toml .python-version $(VENV)/bin/python
	$(if $(shell $(COMPILER) --version 2>/dev/null),,$(error No C++ compiler ($(COMPILER)) was found. Install g++ or clang, or set CXX))
	$(if $(PYTHON),,$(error No Python 3.10 or later was found. Install one, or set PYTHON))
	"$(PYTHON)" scripts/create_venv.py "$(VENV)"
	$(BIN)/python -m pip install --editable ".[$(FAISS),dev]"
	touch $@

demo: install
	$(BIN)/python train.py

# Threads that spin while they wait would starve the other worker.
test: install
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports --no-cache --no-logo

# IMAGES is a directory of images, such as FMD's; VLFEAT is a Python that has cyvlfeat.
bench: install
	$(BIN)/python benchmarks/fisher_vector.py "$(IMAGES)" --vlfeat "$(VLFEAT)"
	$(BIN)/python benchmarks/mixture.py --images "$(IMAGES)"
	$(BIN)/python benchmarks/solvers.py
	$(BIN)/python benchmarks/encoders.py
	$(BIN)/python benchmarks/descriptors.py --images "$(IMAGES)"
	$(BIN)/python benchmarks/backbone.py
	$(BIN)/python benchmarks/interfaces.py

# The timings run even if a test fails, so that one visit to a GPU shows everything.
gpu-check: install
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU.')"
	timeout 290 $(BIN)/python -m pytest -m cuda --tb=short --durations=5; tests=$$?; \
	timeout 180 $(BIN)/python benchmarks/gpu.py && exit $$tests
