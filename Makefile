PYTHON ?= python3
MEMCHECK_JOBS ?= 1
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
COVERAGE_FLOOR := 97
HAS_GPU := $(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"
PYTEST := $(BIN)/python -m pytest
PARALLEL := -q -n auto --maxprocesses 12 --dist worksteal
COMPILE_TESTS := tests/backends/compiled tests/flex/test_switching.py tests/integrations/test_flex_attention.py
OUR_KERNELS := regex=hopper_|ampere_|portable_|backward_p|pack_mask|classify_bias|build_block_mask|recompute_large_bias_lse|bias_gradient|combine_splits|append_tokens|fill_output_rows|fill_gradient_rows|transpose_values|zero_counter|align_rows|sum_gradient_splits|classify_mask_mod|classify_listed_blocks|list_blocks
NEWEST := .venv-newest/bin/python
NEWEST_KERNELS := append bias caches common decoding dropout float8 malformed masks numerics packed block_mask scoring tangent
NEWEST_TESTS := tests/patch tests/flex tests/api/test_forward_mode.py tests/api/test_transforms.py \
	tests/backends/compiled/test_self_check_calls.py $(NEWEST_KERNELS:%=tests/backends/test_%.py) \
	tests/ops/self_check tests/ops/test_torch_ops.py tests/ops/test_prepared.py \
	tests/runtime/test_launch.py tests/runtime/test_compiling.py

.PHONY: demo test test-compile test-newest lint measure coverage memcheck bench

demo: .venv/.runtime
	$(BIN)/gemsattn demo

# On a GPU no kernel's body is traced, so the floor holds only without one.
test: lint measure
	$(HAS_GPU) || $(BIN)/coverage report --format total --fail-under $(COVERAGE_FLOOR)

test-compile: .venv/.dev
	$(PYTEST) $(PARALLEL) $(COMPILE_TESTS)

# Upgrades each time: a release may have come out since the last.
test-newest: | $(NEWEST)
	$(NEWEST) -m pip install --quiet --upgrade --requirement requirements-newest.txt --editable .
	$(NEWEST) -c "import torch, triton; print('torch', torch.__version__, 'and Triton', triton.__version__)"
	$(NEWEST) -m pytest $(PARALLEL) $(NEWEST_TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

measure: .venv/.dev
	$(PYTEST) $(PARALLEL) $(COMPILE_TESTS:%=--ignore %) --cov --cov-report=

coverage: measure
	$(BIN)/coverage report --format markdown > coverage/summary.md

# Without the caching allocator every tensor is an allocation of its own, whose bounds the sanitizer knows.
# Each test with a backward then leaves up to 3 GB of the GPU taken until its process ends, so a process runs only a few.
memcheck: .venv/.dev
	mkdir -p build
	$(PYTEST) -q --collect-only --disable-warnings -m memcheck tests/backends tests/api tests/flex > build/memcheck-collected.txt
	grep :: build/memcheck-collected.txt | PYTORCH_NO_CUDA_MEMORY_CACHING=1 xargs -d '\n' -n 16 -P $(MEMCHECK_JOBS) \
		compute-sanitizer --tool memcheck --error-exitcode 1 --kernel-name '$(OUR_KERNELS)' $(PYTEST) -q

bench: .venv/.dev
	$(BIN)/gemsattn bench

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(NEWEST):
	$(PYTHON) -m venv .venv-newest

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[cpu]'
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/.runtime
