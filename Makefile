PYTHON ?= python3
VENV ?= .venv
EXTRA ?= test
GPU ?= cuda
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=worksteal
INSTALL ?= $(BIN)/python -m pip install --quiet

.PHONY: demo test test-all test-free-threaded test-oclgrind test-hosts test-windows test-lowest scipy-tests lint manual pictures benchmarks gpu clean

.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-slabwise
	$(BIN)/slabwise demo demo

# The files in tests/quick.txt need only the light dependencies, and about a minute.
test: $(VENV)/.has-test-quick
	$(PYTEST) @tests/quick.txt
	@echo "This left out most formats, training, the viewers, devices, clusters, the manual and all"
	@echo "slow tests. To run those too, use: make test-all (it installs several gigabytes)"

test-all: $(VENV)/.has-$(EXTRA)
	$(PYTEST) $(TESTS)

# PyTorch's free-threaded build on PyPI needs gigabytes of CUDA libraries, so its tests are left out.
test-free-threaded: $(VENV)/.has-test-engine
	$(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --require-no-gil \
		tests/engine tests/graph tests/runtime tests/kernels tests/storage/test_crc32c.py \
		--ignore=tests/kernels/devices --ignore=tests/engine/test_torch_threads.py \
		-m 'not torch' $(TESTS)

# Debian's oclgrind simulates an OpenCL device, and reports bad accesses and races.
OCLGRIND ?= /usr/lib/oclgrind/liboclgrind-rt-icd.so
test-oclgrind: $(VENV)/.has-$(EXTRA)
	@test -f $(OCLGRIND) || { echo "$(OCLGRIND) is missing; install oclgrind"; exit 1; }
	rm -rf build/oclgrind && mkdir -p build/oclgrind
	echo $(OCLGRIND) > build/oclgrind/oclgrind.icd
	OCL_ICD_VENDORS=$(CURDIR)/build/oclgrind POCL_DEVICES=none PYOPENCL_NO_CACHE=1 \
		OCLGRIND_DATA_RACES=1 \
		OCLGRIND_MAX_ERRORS=1000000 $(BIN)/pytest -q --require-device=opencl:oclgrind \
		tests/kernels/devices -m 'not large' \
		-k 'not (test_cuda or test_device_choice) and (balls or not float32)' $(TESTS)

# It needs root, iproute2 and unionfs-fuse. All that it sets up lies in namespaces that end with it.
test-hosts: $(VENV)/.has-$(EXTRA)
	@command -v ip >/dev/null && command -v unionfs >/dev/null || { echo "install iproute2 and unionfs-fuse"; exit 1; }
	unshare --net --mount $(BIN)/pytest -q tests/hosts/test_hosts.py $(TESTS)

test-windows:
	.ci/windows -m slabwise demo 'C:\démo 資料'
	.ci/windows -m pytest -q --numprocesses=2 --dist=worksteal -o faulthandler_timeout=300 \
		tests/engine tests/formats tests/storage tests/cache tests/growing $(TESTS)

test-lowest:
	.ci/lowest $(PYTHON) $(TESTS)

scipy-tests: $(VENV)/.has-$(EXTRA)
	$(BIN)/python tests/scipy_suite/run.py $(TESTS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

manual: $(VENV)/.has-manual
	$(BIN)/mkdocs build --strict

pictures: $(VENV)/.has-test
	$(BIN)/python docs/_pictures.py $(PICTURES)

# Two peers conflict with the others, so their benchmarks get environments of their own.
BENCHMARKS ?= window latency small save recording slides genotypes population instruments formats \
	zoom geometry objects segmentation filters augmenting training viewing serving scaling gil floors \
	devices cluster
benchmarks: $(BENCHMARKS:%=benchmark-%)

benchmark-window benchmark-geometry: benchmark-%:
	$(MAKE) VENV=$(VENV)-$* $(VENV)-$*/.has-benchmarks-$*
	$(VENV)-$*/bin/python -m benchmarks.$*

benchmark-%: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.$*

gpu: $(VENV)/.has-test-formats $(VENV)/.has-$(GPU)
	$(BIN)/pytest -q tests/kernels/devices --require-device=$(GPU)
	$(BIN)/python -m benchmarks.devices --device $(GPU)

clean:
	rm -rf $(VENV) demo site benchmark-data

$(VENV)/.has-slabwise: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("slabwise needs Python 3.11 or newer; try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.has-%: $(VENV)/.has-slabwise
	$(INSTALL) --editable '.[$*]'
	@touch $@
