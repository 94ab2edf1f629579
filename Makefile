# Each target does the set-up that it needs, and repeats only what has changed.
# docs/building.md says what each is for.

TORCH ?= 2.14.1
VENV ?= .venv
PYTHON ?= python3

BIN := $(VENV)/bin
STAMPS := $(VENV)/stamps
TORCH_STAMP := $(STAMPS)/torch-$(TORCH)
KERNEL_TESTS := tests -m "kernel and not large"
NATIVE_SOURCES = $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
LOWER_CAPABILITIES = $(BIN)/python -c "import torch; best = torch.backends.cpu.get_cpu_capability(); \
  print({'AVX512': 'avx2 default', 'AVX2': 'default'}.get(best, ''))"

# $(call under_lower_capabilities,title,command) runs the command once for each.
define under_lower_capabilities
@set -e; \
lower=$$($(LOWER_CAPABILITIES)); \
for capability in $$lower; do \
  echo "$(1) with ATEN_CPU_CAPABILITY=$$capability"; \
  ATEN_CPU_CAPABILITY=$$capability $(2); \
done
endef

# The package is built in place, not installed.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.NOTPARALLEL:
.PHONY: build venv demo test test-large bench lint format clean
.PHONY: test-download test-long sanitize accuracy check-install bench-models figures
.PHONY: gpu-check gpu-build gpu-test gpu-sanitize gpu-bench

# egg_info is what tells torch.compile of the backend.
build: venv
	$(BIN)/python setup.py egg_info build_ext --inplace

venv: $(TORCH_STAMP)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(TORCH_STAMP): | $(BIN)/pip
	rm -f $(STAMPS)/torch-*
	$(BIN)/pip install "torch==$(TORCH)" "setuptools>=64" ninja numpy
	mkdir -p $(STAMPS) && touch $@

$(STAMPS)/extra-%: requirements/%.txt | $(TORCH_STAMP)
	$(BIN)/pip install -r $<
	touch $@

# Left alone, pip would replace PyTorch with the one that the newest torchvision asks for.
$(STAMPS)/extra-bench: requirements/bench.txt $(TORCH_STAMP)
	$(BIN)/pip install "torch==$(TORCH)" -r $<
	touch $@

demo: $(STAMPS)/extra-examples build
	$(BIN)/python examples/train_digits.py

test: $(STAMPS)/extra-test build
	$(BIN)/python -m pytest tests -n 2
	$(call under_lower_capabilities,Kernel tests,\
	  $(BIN)/python -m pytest $(KERNEL_TESTS) --backend cpu -n 2)

test-large: $(STAMPS)/extra-test build
	$(BIN)/python -m pytest tests -m large

test-long: $(STAMPS)/extra-test build
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python tests/long_run.py

test-download: $(STAMPS)/extra-test $(STAMPS)/extra-resnet50 build
	$(BIN)/python -m pytest tests -m download

# Python is not instrumented, so the runtime is preloaded, with the library whose `throw` it wraps.
# Python never frees everything, and pytest's usual capture would swallow the report.
SANITIZED := build/sanitize
SANITIZED_PYTEST = \
  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
  $(BIN)/python -m pytest tests -o "pythonpath=$(SANITIZED)/lib ." --capture=sys --backend cpu \
  -m "(kernel or malformed) and not large" $(ARGS)

sanitize: $(STAMPS)/extra-test
	FORCE_CUDA=0 POSTOPS_SANITIZE=1 $(BIN)/python setup.py build \
	  --build-base $(SANITIZED) --build-lib $(SANITIZED)/lib
	$(SANITIZED_PYTEST)
	$(call under_lower_capabilities,Sanitized tests,$(SANITIZED_PYTEST) --quick)

accuracy: build
	$(BIN)/python -m benchmarks.accuracy

check-install:
	$(PYTHON) tools/check_install.py --torch $(TORCH)

bench: build
	$(BIN)/python -m benchmarks --device cpu

bench-models: $(STAMPS)/extra-bench build
	$(BIN)/python -m benchmarks.models

figures: $(STAMPS)/extra-bench build
	$(BIN)/python -m benchmarks.figures

lint: $(STAMPS)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(STAMPS)/extra-lint
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

clean:
	rm -rf build dist *.egg-info torch_postops/*.so torch_postops/_build.*.json

# These use the machine's own Python, with its PyTorch and pytest, and need no network.
gpu-check: gpu-test gpu-sanitize gpu-bench

gpu-build:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch sees no GPU')"
	FORCE_CUDA=1 TORCH_CUDA_ARCH_LIST=native $(PYTHON) setup.py egg_info build_ext --inplace

gpu-test: gpu-build
	$(PYTHON) -m pytest tests --backend cuda

# The caching allocator would hide an overrun inside one of its blocks.
gpu-sanitize: gpu-build
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
	  $(PYTHON) -m pytest $(KERNEL_TESTS) --backend cuda --quick

gpu-bench: gpu-build
	$(PYTHON) -m benchmarks --device cuda
