# Each target does the set-up that it needs, and repeats only what has changed.
# docs/building.md says what each is for.

TORCH ?= 2.14.1
VENV ?= .venv
PYTHON ?= python3

BIN := $(VENV)/bin
STAMPS := $(VENV)/stamps
TORCH_STAMP := $(STAMPS)/torch-$(TORCH)
KERNEL_TESTS := tests -m "kernel and not large and not download"
GPU_PARTS := gpu-test gpu-test-large gpu-sanitize gpu-accuracy gpu-bench-chains gpu-bench-steps
NATIVE_SOURCES = $(shell find csrc examples simulated_cuda tests torch_postops -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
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

# Build only what this machine can run: no CUDA kernels without a GPU, no wider instruction sets.
export POSTOPS_NATIVE ?= 1
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile --disable-pip-version-check

# Modules are compiled when first imported, which saves a minute. Keep the results.
unexport PYTHONDONTWRITEBYTECODE

# The package is built in place, not installed.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.NOTPARALLEL:
.PHONY: build venv demo test test-some test-large bench lint format clean
.PHONY: test-download test-long test-arm sanitize accuracy cuda-toolkit wheel check-install
.PHONY: gpu-check gpu-build $(GPU_PARTS)

# egg_info is what tells torch.compile of the backend.
build: venv
	@echo "Building the kernels: 2 to 4 minutes on two cores the first time, then only what changed"
	@$(BIN)/python setup.py --quiet egg_info build_ext --inplace

venv: $(TORCH_STAMP)

$(BIN)/pip:
	@$(PYTHON) -m venv $(VENV)

$(TORCH_STAMP): | $(BIN)/pip
	@echo "Installing PyTorch $(TORCH) in $(VENV): a download of up to 3 GB, and about a minute more"
	@rm -f $(STAMPS)/torch-*
	@$(PIP_INSTALL) "torch==$(TORCH)" "setuptools>=64" ninja numpy
	@mkdir -p $(STAMPS) && touch $@

# Left alone, pip would replace PyTorch with the one that the newest torchvision asks for.
$(STAMPS)/extra-%: requirements/%.txt $(TORCH_STAMP)
	@echo "Installing $<: under a minute"
	@$(PIP_INSTALL) "torch==$(TORCH)" -r $<
	@touch $@

demo: $(STAMPS)/extra-examples build
	@echo "Training the example, last of all: about half a minute"
	@$(BIN)/python examples/train_digits.py

test: $(STAMPS)/extra-test build
	@echo "Testing: 7 to 12 minutes on two cores"
	@$(BIN)/python -m pytest tests -n 2
	$(call under_lower_capabilities,Kernel tests,\
	  $(BIN)/python -m pytest $(KERNEL_TESTS) --backend cpu -n 2)

test-some: $(STAMPS)/extra-test build
	$(BIN)/python -m pytest tests --backend cpu $(ARGS)

test-large: $(STAMPS)/extra-test build
	$(BIN)/python -m pytest tests -m large

test-long: $(STAMPS)/extra-test build
	OMP_WAIT_POLICY=PASSIVE PYTHONPATH=$$PYTHONPATH:tests $(BIN)/python tests/kernels/long_run.py

# This takes about 20 minutes.
# Debian's Python and PyTorch's wheel for Arm run under qemu, and call this machine's cross compiler.
ARM := $(CURDIR)/build/arm
ARM_PYTHON = CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ FORCE_CUDA=0 PATH=$(abspath $(BIN)):$$PATH \
  CPPFLAGS="-idirafter $(ARM)/root/usr/include" PYTHONPATH=$(ARM)/torch-$(TORCH) OMP_WAIT_POLICY=PASSIVE \
  qemu-aarch64 -cpu neoverse-n1 -L $(ARM)/root $(ARM)/root/usr/bin/python3.11
ARM_TESTS := tests/kernels tests/autograd tests/api tests/backend

$(ARM)/root:
	@for tool in aarch64-linux-gnu-g++ qemu-aarch64 mmdebstrap; do command -v $$tool >/dev/null || { \
	  echo "This needs: apt install g++-aarch64-linux-gnu qemu-user mmdebstrap"; exit 1; }; done
	mkdir -p $(ARM) && rm -rf $@.part
	mmdebstrap --quiet --variant=extract --architectures=arm64 \
	  --include=python3.11,libpython3.11-dev,libstdc++6 bookworm $@.part
	@# PyTorch crashes on this machine's description of its cores, so qemu shows it these.
	mkdir -p $@.part/proc && for core in $$(seq 0 $$(($$(nproc --all) - 1))); do \
	  printf 'processor : %s\nCPU implementer : 0x41\nCPU architecture: 8\nCPU part : 0xd0c\n\n' $$core; \
	  folder=$@.part/sys/devices/system/cpu/cpu$$core/regs/identification; \
	  mkdir -p $$folder && echo 0x00000000410fd0c0 >$$folder/midr_el1; \
	done >$@.part/proc/cpuinfo
	mv $@.part $@

$(ARM)/torch-$(TORCH): | $(BIN)/pip
	$(PIP_INSTALL) --target $@ --python-version 3.11 --only-binary :all: \
	  $(foreach glibc,17 18 24 25 26 27 28 34,--platform manylinux_2_$(glibc)_aarch64) \
	  --platform manylinux2014_aarch64 "torch==$(TORCH)" "setuptools>=64" numpy pytest hypothesis expecttest \
	  transformers accelerate

test-arm: venv $(ARM)/root $(ARM)/torch-$(TORCH)
	$(ARM_PYTHON) setup.py --quiet egg_info build_ext --inplace
	$(ARM_PYTHON) -m pytest --backend cpu -m "not (large or download or spawns)" --quick $(or $(ARGS),$(ARM_TESTS))

test-download: $(STAMPS)/extra-test $(STAMPS)/extra-resnet50 $(STAMPS)/extra-finetune build
	$(BIN)/python -m pytest tests -m download

# Python is not instrumented, so the runtime is preloaded, with the library whose `throw` it wraps.
# Python never frees everything, and pytest's usual capture would swallow the report.
SANITIZED := build/sanitize
SANITIZED_PYTEST = \
  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
  $(BIN)/python -m pytest tests -o "pythonpath=$(SANITIZED)/lib . tests" --capture=sys --backend cpu \
  -m "(kernel or malformed) and not large and not download" $(ARGS)

sanitize: $(STAMPS)/extra-test
	FORCE_CUDA=0 POSTOPS_SANITIZE=1 $(BIN)/python setup.py egg_info build \
	  --build-base $(SANITIZED) --build-lib $(SANITIZED)/lib
	$(SANITIZED_PYTEST)
	$(call under_lower_capabilities,Sanitized tests,$(SANITIZED_PYTEST) --quick)

accuracy: build
	$(BIN)/python -m benchmarks accuracy

# A CUDA build of PyTorch has installed cuda-toolkit, so these extras come in the version that it needs.
cuda-toolkit: venv
	@command -v nvcc >/dev/null || ! $(BIN)/pip show --quiet cuda-toolkit || \
	  $(PIP_INSTALL) "cuda-toolkit[cccl,crt,nvcc,nvvm]"

wheel: $(STAMPS)/extra-wheel cuda-toolkit
	$(BIN)/python tools/build_wheel.py

check-install:
	POSTOPS_NATIVE=0 $(PYTHON) tools/check_install.py --torch $(TORCH) $(ARGS)

bench: $(STAMPS)/extra-bench build
	$(BIN)/python -m benchmarks $(ARGS)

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

# These use the machine's own Python, with its PyTorch, pytest and pytest-xdist, and need no network.
# The parts take turns, so that each has every core and nothing disturbs a timing. gpu-check goes on
# after one fails. A part fails after GPU_TIME_LIMIT, which does not count the build.
GPU_JOBS ?= $(shell n=$$(nproc); echo $$((n < 16 ? n : 16)))
GPU_TIME_LIMIT ?= 7m
# Interrupted, pytest still reports the failures that it has seen.
LIMITED := timeout --foreground --verbose --signal=INT --kill-after=30 $(GPU_TIME_LIMIT)
ONE_THREAD := OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1

gpu-check:
	$(MAKE) --keep-going $(GPU_PARTS)

gpu-build:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch sees no GPU')"
	FORCE_CUDA=1 TORCH_CUDA_ARCH_LIST=native $(PYTHON) setup.py egg_info build_ext --inplace

$(GPU_PARTS): gpu-build

gpu-test:
	$(ONE_THREAD) $(LIMITED) $(PYTHON) -m pytest tests --backend cuda -q -n $(GPU_JOBS)

# One at a time, since they need 18 GB. Only these reach the kernels with 64-bit indices.
gpu-test-large:
	$(LIMITED) $(PYTHON) -m pytest tests/kernels/test_large.py -m large --backend cuda -q -rfEs

# Each shard has a sanitizer of its own. The caching allocator would hide an overrun inside one of
# its blocks. To look for races, use `--tool racecheck` without `--kernel-name`, with which it crashes
# in cuBLAS. It reports one hazard in a kernel of cuBLAS's.
gpu-sanitize:
	seq $(GPU_JOBS) | $(ONE_THREAD) PYTORCH_NO_CUDA_MEMORY_CACHING=1 xargs -P 0 -I {} \
	  $(LIMITED) compute-sanitizer --tool memcheck --error-exitcode 1 \
	  $(PYTHON) -m pytest $(KERNEL_TESTS) --backend cuda --quick -q --shard {}/$(GPU_JOBS)

gpu-accuracy:
	$(LIMITED) $(PYTHON) -m benchmarks accuracy --device cuda

gpu-bench-chains:
	$(LIMITED) $(PYTHON) -m benchmarks chains --device cuda

gpu-bench-steps:
	$(LIMITED) $(PYTHON) -m benchmarks gpu_models gpu_layers --device cuda --without liger
