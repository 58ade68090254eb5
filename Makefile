# Every target first sets up .venv. With `VENV=` it uses the current environment and installs nothing.
# ARGS goes to the example or to pytest: make test ARGS="-k decode"
PYTHON ?= python3
VENV ?= .venv
# With a GPU, the release that the kernels were tuned and tested on, which brings Triton 3.6.
TORCH ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),2.11.0,2.13.0)

RUN := $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
READY := $(if $(VENV),$(VENV)/.ready)
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

export BENCHMARKS_SGLANG ?= $(wildcard $(CURDIR)/build/sglang)
UNPACK := $(RUN) -m pip install --quiet --no-deps --no-compile --only-binary :all:
ENGINES := $(foreach name,common vllm sglang,build/engines/$(name)/.ready)
# Between the installed Triton and the newest, which is build/triton.
TRITONS := build/triton-3.7.1 build/triton-3.8.0

.PHONY: help setup demo test lint fetch sanitize

help:
	@echo "make demo      run a language model on the kernels, and compare it with transformers"
	@echo "make test      run the tests: on the GPU, or without one in Triton's interpreter"
	@echo "make lint      run ruff and mypy"
	@echo "make fetch     unpack vLLM, SGLang, the later Tritons and the oldest FlashInfer, for make test to cover"
	@echo "make sanitize  run the kernels on the GPU under NVIDIA's compute-sanitizer"
	@echo "make setup     only set up $(VENV)"

setup: $(READY)

demo: setup
	$(RUN) examples/generate.py --compare $(ARGS)

test: setup
	$(RUN) -m pytest -n logical --maxprocesses 16 --dist worksteal $(ARGS)

lint: setup
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

# build/sglang is the older SGLang whose ops kernelcat has. Only its Python files are used, so any wheel will do.
fetch: setup $(ENGINES) $(TRITONS)
	test -d build/sglang || $(UNPACK) --python-version 3.12 --platform manylinux_2_34_x86_64 --target build/sglang \
		sglang==0.5.20
	test -d build/triton || $(UNPACK) --target build/triton triton==3.9.0
	test -d build/flashinfer || $(UNPACK) --target build/flashinfer flashinfer-python==0.7.6.post1 apache-tvm-ffi==0.1.16 \
		nvidia-ml-py==13.620.70 requests==2.34.2 urllib3==2.8.1 charset-normalizer==3.5.3 certifi==2026.10.19.post1

$(TRITONS): build/triton-%: | setup
	$(UNPACK) --target $@ triton==$*

build/engines/%/.ready: tests/engines/requirements/%.txt tests/engines/fetch.py | setup
	$(RUN) -m tests.engines.fetch $* $(@D)

# PyTorch's own kernels, whose names are mangled, are left out.
sanitize: setup
	compute-sanitizer --error-exitcode 1 --kernel-name-exclude kns=_Z $(RUN) -m tests.sanitize $(ARGS)

# A CUDA build of PyTorch brings its own Triton. Beside a CPU build, take the oldest that is supported.
$(VENV)/.ready: pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("Needs Python 3.10+; set PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install $(INSTALL_FLAGS) torch==$(TORCH) -r requirements-dev.txt
	$(RUN) -c 'import triton' 2>/dev/null || $(RUN) -m pip install $(INSTALL_FLAGS) "triton==3.6.0; sys_platform == 'linux'"
	$(RUN) -m pip install --quiet -e .
	touch $@
