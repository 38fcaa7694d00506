# Each target builds .venv/ first when needed. With PYTHON=python3 it uses that environment and installs nothing.
ifneq ($(origin PYTHON),command line)
PYTHON := .venv/bin/python
ENVIRONMENT := .venv/installed
endif

BENCHMARKS := bench bench-gpu bench-plan bench-loading bench-real-size bench-scaling bench-memory bench-data \
	bench-quantize bench-qlora-memory bench-learning
.PHONY: help install sft test test-slow lint soak $(BENCHMARKS)

help:
	@echo "make install       build .venv/ with the tested versions"
	@echo "make sft           train a tiny GLM-4V on the CPU"
	@echo "make sft RECIPE=R  train your recipe on all GPUs; ARGS='key=value ...' overrides it"
	@echo "make test          run the tests; ARGS go to pytest"
	@echo "make test-slow     test the demo, the docs, installation, NVMe offload and real weights"
	@echo "make lint          check style, types and the direction of imports"
	@echo "make soak          kill a run 50 times, and compare it with one that was left alone"
	@echo "make bench         compare speed, memory and start-up with LLaMA-Factory, on 2 CPU ranks"
	@echo "make bench-gpu     measure 9B models on one card"
	@echo "make bench-plan    compare finetune plan with measured memory"
	@echo "The other benchmarks are listed in docs/development.md."

install: $(ENVIRONMENT)

.venv/installed: pyproject.toml constraints.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

sft: $(ENVIRONMENT)
ifdef RECIPE
	$(PYTHON) -m finetune train --recipe "$(RECIPE)" $(ARGS)
else
	$(PYTHON) -m demo
endif

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest -m "not slow" $(ARGS)

test-slow: $(ENVIRONMENT)
	$(PYTHON) -m pytest -m slow $(ARGS)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'

soak: $(ENVIRONMENT)
	$(PYTHON) -m tests.soak $(ARGS)

bench: MODULE := speed
bench-gpu: MODULE := gpu
bench-plan: MODULE := plan_accuracy
bench-loading: MODULE := loading
bench-real-size: MODULE := real_size
bench-scaling: MODULE := scaling
bench-memory: MODULE := export_memory
bench-data: MODULE := data_preparation
bench-quantize: MODULE := quantization
bench-qlora-memory: MODULE := qlora_memory
bench-learning: MODULE := learning
$(BENCHMARKS): $(ENVIRONMENT)
	$(PYTHON) -m benchmarks.$(MODULE) $(ARGS)
