# PYTHON=python3 uses an environment that has the dependencies already, and needs no network.
PYTHON ?= .venv/bin/python
JOBS ?= $(shell nproc)
VENV := $(if $(filter .venv/%,$(PYTHON)),.venv/pyvenv.cfg)
needs = $(if $(VENV),$(PYTHON) -m pip install -q --no-compile $(1))
sources = $(shell find $(1) -name '*.[ch]pp' -o -name '*.[ch]' -o -name '*.cu')
BUILD_TOOLS := scikit-build-core nanobind cmake ninja
SANITIZED := build/address build/thread
ifdef VENV
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# The tests import few of the installed modules, but each of those many times.
unexport PYTHONDONTWRITEBYTECODE
endif

.PHONY: demo wheel site test test-quick test-cpp test-python test-installs benchmark benchmark-without-gpu lint package dependencies $(SANITIZED)

demo: $(VENV)
	$(call needs,$(BUILD_TOOLS) numpy)
	if nvidia-smi -L >/dev/null 2>&1; then $(MAKE) dependencies; fi
	$(MAKE) package
	$(PYTHON) examples/demo.py

# TORCH="2.11.0 2.16.0" leaves out the shims of other releases.
wheel: $(VENV)
	$(call needs,'pip>=25.1' build wheel auditwheel patchelf)
	$(PYTHON) release/build_wheel.py $(TORCH)

site: dependencies
	$(PYTHON) -m mkdocs build -q

# The builds run side by side, since each alone leaves cores idle. The tests do not, since some are timed.
test: dependencies
	$(MAKE) -o dependencies -j3 package $(SANITIZED)
	$(MAKE) $(addprefix -o ,dependencies package $(SANITIZED)) test-cpp test-python

.venv/pyvenv.cfg:
	python3 -m venv .venv

dependencies: $(VENV)
	$(call needs,$(BUILD_TOOLS) -r tests/requirements.txt)

package:
	$(PYTHON) -m pip install -q --no-build-isolation --no-deps -C build-dir=build/package .

build/address: SANITIZERS := address,undefined
build/thread: SANITIZERS := thread
$(SANITIZED): dependencies
	cmake -S . -B $@ -G Ninja -DMILLPOND_TESTS=ON -DMILLPOND_SANITIZE=$(SANITIZERS) \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 -g1"
	cmake --build $@ -j $(JOBS)

# The CUDA driver maps addresses in ASan's shadow gap. TSan sleeps for a second at the exit of a
# test with threads, to catch late races, so several of those tests can share a core.
test-cpp: $(SANITIZED)
	ASAN_OPTIONS=protect_shadow_gap=0 ctest --test-dir build/address -j $(JOBS) --output-on-failure
	ctest --test-dir build/thread -j $$((3 * $(JOBS))) --output-on-failure

test-python: dependencies
	$(MAKE) package
	$(PYTHON) -m pytest -q -n $(JOBS) --dist worksteal -m 'not (gpu and exclusive or starts_jax)'
	$(PYTHON) -m pytest -q -m 'gpu and exclusive or starts_jax'

# One unoptimised build serves C++ and Python, and the installed package stays as it is. It runs
# every C++ test on fewer seeds, and the Python tests that start few interpreters.
QUICK_TESTS := convert deleters dlpack interfaces pool project python_layers streams surface
test-quick: dependencies
	$(PYTHON) -m pip install -q --no-build-isolation --no-deps --upgrade --target build/quick/site \
	  -C build-dir=build/quick -C cmake.build-type=None -C cmake.define.MILLPOND_TESTS=ON .
	MILLPOND_TEST_SEEDS=$${MILLPOND_TEST_SEEDS:-1-10} \
	  ctest --test-dir build/quick -j $(JOBS) --output-on-failure --progress
	PYTHONPATH=$(CURDIR)/build/quick/site $(PYTHON) -m pytest -q -n $(JOBS) --dist worksteal \
	  -m 'not gpu' $(QUICK_TESTS:%=tests/python/test_%.py)

# These need a package index and build the project twice more, so `.ci/run` has them, not `test`.
test-installs: dependencies
	$(MAKE) package
	$(PYTHON) -m pytest -q tests/installs

benchmark: dependencies
	$(call needs,torchvision transformers)
	$(MAKE) package
	$(PYTHON) benchmarks/run.py

benchmark-without-gpu: $(VENV)
	$(call needs,$(BUILD_TOOLS) matplotlib)
	$(MAKE) package
	$(PYTHON) benchmarks/plot.py
	$(PYTHON) benchmarks/without_gpu.py $(addprefix --trace ,$(TRACES))
	$(PYTHON) benchmarks/random_programs.py

# After `make test`, which installs the tools and the package.
lint:
	clang-format --dry-run -Werror $(call sources,include src shims python tests benchmarks examples)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -m mkdocs build -q
	$(PYTHON) .ci/tidy.py
