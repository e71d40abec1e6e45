PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Python compiles the few modules that get imported, so pip need not compile them all.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable
NULL_VENV := .venv-null-gpu

.PHONY: demo test test-cold test-cluster test-gpu sweep test-null-gpu null-gpu test-torch lint readmes pictures benchmark gpu-report

demo: $(VENV)/.run
	$(BIN)/python scripts/demo.py

test: $(VENV)/.dev $(VENV)/.torchao
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not cluster and not cuda and not cold'

test-cold: $(VENV)/.dev $(VENV)/.transformers-4
	$(BIN)/pytest -m cold

test-cluster: $(VENV)/.dev
	$(BIN)/pytest -m cluster

test-gpu: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 4 -m cuda

# Every model family of transformers against its own loss: see docs/models.md.
sweep: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m sweep $(ARGS)

# The CUDA path without a GPU: see CONTRIBUTING.md. `make null-gpu` only installs.
ifeq ($(shell uname -sm),Linux x86_64)
null-gpu: $(NULL_VENV)/.installed

test-null-gpu: null-gpu
	$(NULL_VENV)/bin/pytest tests/system/null_gpu --numprocesses 2 --dist worksteal \
		-m '$(if $(MATRIX),matrix,not matrix$(if $(FULL),, and not full))' $(ARGS)
else
null-gpu test-null-gpu:
	@echo 'Skipped: the null GPU needs Linux on x86-64, and this is $(shell uname -sm).'
endif

# The tests under another release, in an environment of its own: make test-torch TORCH=2.15.0
test-torch:
	test -n '$(TORCH)'
	$(PYTHON) -m venv .venv-$(TORCH)
	grep -v '^torch==' constraints.txt >.venv-$(TORCH)/constraints.txt
	.venv-$(TORCH)/bin/pip install --quiet --constraint .venv-$(TORCH)/constraints.txt \
		--ignore-requires-python 'torch==$(TORCH)' --editable '.[dev]'
	touch .venv-$(TORCH)/.run .venv-$(TORCH)/.dev
	$(MAKE) test VENV=.venv-$(TORCH)

lint: $(VENV)/.dev
	rm -rf $(VENV)/patched
	$(BIN)/python -m scripts.chain.apply_patches $(VENV)/patched
	$(BIN)/ruff check . $(VENV)/patched/*.py
	$(BIN)/ruff format --check . $(VENV)/patched/*.py
	$(BIN)/mypy llm_ladder scripts 07-llama-405b/*.py $(VENV)/patched/*.py
	$(BIN)/mypy benchmarks
	$(BIN)/mypy tests/system/null_gpu/run.py tests/system/null_gpu/checks.py tests/system/null_gpu/site
	for chapter in 0[1-6]*; do $(BIN)/mypy "$$chapter"/*.py || exit 1; done
	$(BIN)/shellcheck .ci/run 0*/*.sh 0*/*.sbatch

readmes: $(VENV)/.run
	$(BIN)/python -m scripts.chain.refresh_readmes

pictures: $(VENV)/.run
	$(BIN)/python -m scripts.figures.draw_ideas
	$(BIN)/python -m scripts.figures.draw_timelines

benchmark: $(VENV)/.torchao
	$(BIN)/python -m benchmarks $(ARGS)

gpu-report: $(VENV)/.torchao
	PYTHONPATH=$(abspath $(VENV))/torchao $(BIN)/python -m benchmarks.gpu_report $(ARGS)

$(VENV)/.run: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[plot]'
	touch $@

$(VENV)/.dev: $(VENV)/.run
	$(INSTALL) '.[dev]'
	touch $@

# Many servers still load models with transformers 4. The tests of the export put this folder on
# PYTHONPATH to do the same, on the environment's own torch.
$(VENV)/.transformers-4: $(VENV)/.dev
	rm -rf $(VENV)/transformers-4
	$(BIN)/pip install --quiet --no-deps --target $(VENV)/transformers-4 \
		transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 requests==2.34.2
	touch $@

# transformers imports torchao wherever it finds it, which slows the start of every process. So it
# gets a folder of its own, which the tests of the fp8 extra put on PYTHONPATH.
$(VENV)/.torchao: $(VENV)/.dev
	rm -rf $(VENV)/torchao
	$(BIN)/pip install --quiet --no-deps --constraint constraints.txt --target $(VENV)/torchao torchao
	touch $@

# The pinned torch in its CUDA build. Where pip also knows a "+cpu" build, == would take that one,
# and === does not.
$(NULL_VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(NULL_VENV)
	sed 's/^torch==/torch===/' constraints.txt >$(NULL_VENV)/constraints.txt
	$(NULL_VENV)/bin/pip install --quiet --no-compile --constraint $(NULL_VENV)/constraints.txt \
		--editable '.[benchmark,fp8]' pytest pytest-xdist
	touch $@
