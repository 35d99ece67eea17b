# Every target does its own set-up in .venv, and rebuilds the kernels when their source has changed.

PYTHON ?= python3
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu
# Code for 8.0 also serves 8.6 and 8.9, and later cards run the PTX of the last.
WHEEL_ARCHITECTURES ?= 8.0;9.0;10.0;12.0

BIN := .venv/bin
PIP := $(BIN)/python -m pip
HAS_NVIDIA_DRIVER := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
# Folders are listed too, so that deleting a file counts as a change.
BUILD_INPUTS := setup.py pyproject.toml $(shell find csrc)
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

NVCC_FOLDER := $(CURDIR)/.venv/cuda/nvidia/cu13/bin
export PATH := $(PATH):$(NVCC_FOLDER)

.PHONY: demo test lint format dev peers nvcc wheel environment
# Two installs into one environment would corrupt it.
.NOTPARALLEL:

demo: .venv/demo.stamp
	$(BIN)/python examples/make_series.py runs/demo.csv
	$(BIN)/ssmkernels train runs/demo.csv --model decompssm --horizon 24 --out runs/demo --overwrite

test: dev
	$(BIN)/python -m pytest --numprocesses logical --dist worksteal $(ARGS)

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/lint-imports
	$(BIN)/mypy

format: dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

dev: .venv/dev.stamp .venv/upstream.stamp

# The Python sources of mamba-ssm and causal-conv1d, for tests and benchmarks. They import Triton.
.venv/upstream.stamp: bench/upstream.sh | .venv/dev.stamp
ifeq ($(shell uname),Linux)
	PYTHON=$(BIN)/python bench/upstream.sh
endif
	touch $@

# JAX must take the same major version of CUDA as torch, or it installs a second set of its libraries.
peers: .venv/peers.stamp .venv/upstream.stamp
ifdef HAS_NVIDIA_DRIVER
	$(PIP) install "$$($(BIN)/python -c 'import torch; v = torch.version.cuda; print(f"jax[cuda{v[:2]}]" if v else "jax")')"
endif

# The release wheel, in dist/. It fails rather than leave a library out.
wheel: nvcc
	rm -f dist/*.whl
	TORCH_CUDA_ARCH_LIST='$(WHEEL_ARCHITECTURES)' $(PIP) wheel --no-deps --no-cache-dir --wheel-dir dist .
	for library in libcpu_ libcuda_; do $(BIN)/python -m zipfile --list dist/*.whl | grep $$library || exit; done

# Takes nvcc from NVIDIA's PyPI packages, unless there is one.
nvcc: environment
	command -v nvcc || $(PIP) install --quiet --target .venv/cuda 'cuda-toolkit[nvcc,cudart,crt,nvvm,cccl]==13.0.*'

# Without a card, one architecture shows that the CUDA library builds.
ifndef HAS_NVIDIA_DRIVER
.venv/demo.stamp .venv/dev.stamp .venv/peers.stamp: export TORCH_CUDA_ARCH_LIST ?= 9.0
endif
.venv/demo.stamp: EXTRAS := forecast
.venv/dev.stamp: EXTRAS := test,lint
.venv/peers.stamp: EXTRAS := test,peers
.venv/demo.stamp .venv/dev.stamp .venv/peers.stamp: $(BUILD_INPUTS) | .venv/torch.stamp
	$(PIP) install --editable '.[$(EXTRAS)]'
	touch $@

# On Linux, PyPI's torch brings several GB of CUDA. Without a driver, first take a +cpu build from pip's own
# sources or else from PyTorch's index. The package's install then adds its dependencies, or the default
# torch if neither had one.
.venv/torch.stamp: | environment
ifeq ($(shell uname)$(HAS_NVIDIA_DRIVER),Linux)
	$(PIP) show --quiet torch 2>/dev/null \
	|| { cpu=$$($(PIP) index versions torch 2>/dev/null | grep -Eo '[0-9.]+\+cpu' | head -n 1); \
	     [ -n "$$cpu" ] && $(PIP) install --no-deps "torch==$$cpu"; } \
	|| $(PIP) install --no-deps --index-url $(TORCH_CPU_INDEX) --retries 1 --timeout 10 torch \
	|| echo "Found no CPU build of torch; the default build will be installed."
endif
	touch $@

environment:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON")'
	@$(PIP) --version >/dev/null 2>&1 || $(PYTHON) -m venv .venv
