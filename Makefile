BIN := .venv/bin
CREATED := .venv/.created
READY := .venv/.ready
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool) 2>/dev/null)))
PYTHON ?= python3
# Notebooks run in this environment's kernel, whatever else is registered.
export JUPYTER_PREFER_ENV_PATH := 1

.PHONY: report test env lab lint bench lock

report: $(READY)
	$(BIN)/workbench report

# Three workers keep two cores busy while some tests wait. A thread that spins while idle would take a core from them.
# With its defaults, glibc keeps returning memory that LLVM then has to fault in again.
# Reordered by their number of tests, the slow notebook files would start last.
test: $(READY)
	OMP_WAIT_POLICY=PASSIVE TVM_THREAD_POOL_SPIN_COUNT=0 PYTHONDONTWRITEBYTECODE= \
		MALLOC_TOP_PAD_=67108864 MALLOC_MMAP_THRESHOLD_=33554432 \
		$(BIN)/pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder

env: $(READY)

lab: $(READY)
	$(BIN)/jupyter lab --ip=127.0.0.1

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy workbench benchmarks

bench: $(READY)
	$(BIN)/python -m benchmarks $(BENCH)

# Keeps the pinned versions where it can; `make lock LOCK=--upgrade` takes the newest.
# environment.yml pins PyTorch. Without conda it comes from PyPI, and then picks its own CUDA runtime.
lock: $(READY)
	printf '%s\n' torch torchvision cuda-bindings nvidia-cuda-runtime > .venv/unlocked.txt
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --universal --python-version 3.11 --no-annotate \
		--excludes .venv/unlocked.txt --custom-compile-command "make lock" --output-file requirements.lock $(LOCK)

$(CREATED): environment.yml
ifneq ($(CONDA),)
	rm -rf .venv
	"$(CONDA)" env create --yes --quiet --prefix "$(CURDIR)/.venv" --file environment.yml
ifeq ($(shell uname),Linux)
# TVM takes a backtrace on every import, and reading these two files' debugging data for it takes most of a second.
	$(BIN)/llvm-strip --strip-debug $$(realpath $(BIN)/python .venv/lib/libstdc++.so.6)
endif
else
	$(PYTHON) -m venv --clear .venv
endif
	touch $@

$(READY): $(CREATED) pyproject.toml requirements.lock
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable ".[peers,opencl,cuda,cluster,dev]"
	$(BIN)/workbench get-emulators --arm || echo "Going on without emulators: their rows will be compiled only."
	$(BIN)/workbench doctor
	touch $@
