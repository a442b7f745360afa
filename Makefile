# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
ONE_THREAD = OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
WORKERS ?= 2
BIN = $(VENV)/bin

.PHONY: train test test-slow test-floors lint export docs stills lab

train: $(VENV)/.runtime  ## train on the bundled sample, into the next free runs/N; runs/latest points to it
	@n=1; while [ -e runs/$$n ]; do n=$$((n + 1)); done; \
	$(BIN)/geolip train --out runs/$$n $(ARGS) && ln -sfn $$n runs/latest

test: lint
	$(ONE_THREAD) $(BIN)/nbdev_test --n_workers $(WORKERS)
	$(ONE_THREAD) $(BIN)/pytest -q -n $(WORKERS) -m "not slow"

test-slow: $(VENV)/.dev  ## wheels, pretrained models, and in a browser the site that `make docs` built
	$(ONE_THREAD) $(BIN)/pytest -q -n $(WORKERS) --dist loadfile -m slow

test-floors:  ## the main job, with the oldest version that each requirement allows
	$(PYTHON) scripts/run_at_floors.py .venv-floors

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python scripts/export.py --check

export: $(VENV)/.dev  ## write geolip/ and README.md from the notebooks
	$(BIN)/python scripts/export.py

docs: $(VENV)/.dev
	$(BIN)/python scripts/build_docs.py

stills: $(VENV)/.dev  ## store a picture of each interactive figure, in all notebooks or in NBS=...
	$(BIN)/python scripts/draw_stills.py $(NBS)

lab: $(VENV)/.dev
	$(BIN)/jupyter lab nbs

$(VENV)/.runtime: settings.ini setup.py
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "geolip needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@echo "Installing PyTorch and geolip into $(VENV); the first time takes a few minutes."
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install -q -e '.[dev,adapters,onnx]'
	@touch $@
