# Each target first installs what it needs into .venv.
#   make demo [ARGS=FILE.npz]   make test [ARGS="-k causal"]   make bench [ARGS=core]
#   make lint    make format    make variants    make sanitize    make tune    make clean
#   make test-all    make test-slow    make oldest    make newest    make same [ARGS=REVISION]

PYTHON ?= python3
VENV ?= .venv

# The CUDA version that the driver runs: 13 from driver 580, 12 from 525, and none without one.
DRIVER_CUDA := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | \
	awk -F. 'NR == 1 && $$1 + 0 >= 525 { print ($$1 >= 580 ? 13 : 12) }')
# CUDA=13 gets CuPy and NVRTC even without a driver; that is enough to compile kernels.
CUDA ?= $(DRIVER_CUDA)

RUN := $(VENV)/bin/python -m
# Exact versions, on any Python. docs/testing.md says how to refresh them.
CONSTRAINTS ?= .ci/constraints.txt
INSTALL := $(RUN) pip install --disable-pip-version-check $(addprefix --constraint ,$(CONSTRAINTS))
BASE := $(VENV)/installed-base$(CUDA)
CPP_SOURCES = $(shell find kernels_cu tests/support/emulator -name '*.cu*' -o -name '*.h' -o -name '*.cpp')
DEV := $(VENV)/installed-dev$(CUDA)

.PHONY: demo test test-all test-slow bench lint format variants same sanitize tune oldest newest clean

demo: $(BASE)
	$(RUN) cuflash demo $(ARGS)

test: $(DEV)
	$(RUN) pytest -n auto -m 'not slow' $(ARGS)

test-all: $(DEV)
	$(RUN) pytest -n auto $(ARGS)

test-slow: $(DEV)
	$(RUN) pytest -n auto -m slow $(ARGS)

bench: $(DEV)
	$(RUN) cuflash bench $(ARGS)

lint: $(DEV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(CPP_SOURCES)

format: $(DEV)
	$(RUN) ruff format .
	$(VENV)/bin/clang-format -i $(CPP_SOURCES)

variants: $(DEV)
	$(RUN) tests.tools.compile_variants $(ARGS)

same: $(DEV)
	$(RUN) tests.tools.same $(ARGS)

# These two make environments of their own.
oldest newest:
	.ci/end $@

tune: $(BASE)
	$(RUN) cuflash.bench._tune $(ARGS)

# The first run compiles, and checks the results without a tool.
TOOLS ?= memcheck initcheck synccheck
SANITIZE := compute-sanitizer --error-exitcode 1 --print-limit 20 --show-backtrace device
memcheck_FLAGS := --padding 4096 --destroy-on-device-error kernel --report-api-errors no
sanitize: $(DEV)
	$(RUN) tests.tools.launch_every_kernel $(ARGS)
	status=0; $(foreach tool,$(TOOLS),$(SANITIZE) --tool $(tool) $($(tool)_FLAGS) \
		$(RUN) tests.tools.launch_every_kernel $(ARGS) || status=1;) exit $$status

clean:
	rm -rf $(VENV) build dist cuflash.egg-info

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "cuflash needs Python 3.11 or later: try make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(BASE): pyproject.toml $(CONSTRAINTS) | $(VENV)/bin/pip
	$(INSTALL) -e ".$(if $(CUDA),[cuda$(CUDA)])"
	@touch $@

comma := ,
$(DEV): pyproject.toml $(CONSTRAINTS) | $(VENV)/bin/pip
	$(INSTALL) -e ".[dev$(if $(CUDA),$(comma)cuda$(CUDA))]" \
		$(if $(and $(DRIVER_CUDA),$(CUDA)),"jax[cuda$(CUDA)]")
	@touch $@ $(BASE)
