# Each target sets up the virtual environment that it needs. To run test, lint or sanitize in an
# existing one instead, name its interpreter: make sanitize PYTHON=python3

SYSTEM_PYTHON ?= python3
COMPUTE_SANITIZER ?= compute-sanitizer
PYTEST_FLAGS ?= -n auto --maxprocesses 16 --dist worksteal

# cuda12 or cuda13, whichever the NVIDIA driver supports; empty without a driver.
CUDA_EXTRA := $(shell $(SYSTEM_PYTHON) -c "import ctypes; version = ctypes.c_int(); \
	ctypes.CDLL('libcuda.so.1').cuDriverGetVersion(ctypes.byref(version)); \
	print('cuda13' if version.value >= 13000 else 'cuda12' if version.value else '')" 2>/dev/null)

ifeq ($(origin PYTHON),command line)
TEST_PYTHON := $(PYTHON)
else
TEST_PYTHON := .venv-test/bin/python
TEST_ENVIRONMENT := .venv-test/installed
endif

.PHONY: demo test test-slow test-reference lint sanitize reference

demo: .venv-demo/installed
	.venv-demo/bin/lowprec compare

# Tests start many interpreters, and under PYTHONDONTWRITEBYTECODE each would compile lowprec anew.
test test-slow: $(TEST_ENVIRONMENT)
	$(TEST_PYTHON) -m compileall -q lowprec
	$(TEST_PYTHON) -m pytest $(PYTEST_FLAGS) -m "$(if $(filter test,$@),not )slow"

# The tests of bytes and products again, on the backend that runs where there is no compiler.
test-reference: $(TEST_ENVIRONMENT)
	LOWPREC_CPU_BACKEND=numpy $(TEST_PYTHON) -m pytest $(PYTEST_FLAGS) -m "not gpu and not slow" \
		$(addprefix tests/,arrays compat cpu dispatch files formats interop ops) \
		tests/kernels/test_fuzz.py tests/jax/bridge/test_primitive.py tests/test_released.py

lint: $(TEST_ENVIRONMENT)
	$(TEST_PYTHON) -m ruff check
	$(TEST_PYTHON) -m ruff format --check
	$(TEST_PYTHON) -m mypy

reference: $(TEST_ENVIRONMENT)
	$(TEST_PYTHON) docs/reference.py

sanitize: $(TEST_ENVIRONMENT)
	for tool in memcheck racecheck initcheck; do \
		LOWPREC_SANITIZER=$$tool $(COMPUTE_SANITIZER) --tool $$tool --error-exitcode 1 \
			$(TEST_PYTHON) -m pytest -q tests/kernels/test_safety.py || exit 1; \
	done

.venv-demo/installed: setup.cfg
	$(SYSTEM_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[cpu$(CUDA_EXTRA:%=,%)]"
	touch $@

# With no driver, NVRTC alone still lets the tests compile every kind of kernel.
.venv-test/installed: setup.cfg
	$(SYSTEM_PYTHON) -m venv $(@D)
ifeq ($(CUDA_EXTRA),)
	$(@D)/bin/python -m pip install --quiet --editable ".[test]" torch==2.13.0 \
		"nvidia-cuda-nvrtc-cu12>=12.8; sys_platform == 'linux'"
else
	$(@D)/bin/python -m pip install --quiet --editable ".[test,$(CUDA_EXTRA)]"
endif
	touch $@
