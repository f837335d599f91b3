# `make gpu` tries the trainer on a GPU, and needs no network. For a machine that has none, first run
# `make gpu-bundle` elsewhere, and copy this folder there with .whl/ and without .venv/.
SIZE ?= full
BUNDLE_PYTHON ?= 3.12
# What an image for machine learning lacks, or has in too old a version. It brings torch, Triton and pyarrow.
BUNDLE ?= accelerate anyio click datasets dill<0.4.2 faker hf-xet httpx2 huggingface_hub idna \
	jsonschema jsonschema-specifications kernels msgspec multiprocess<0.70.20 peft referencing rpds-py \
	setuptools starlette tokenizers tomlkit transformers trl truststore uvicorn \
	httpcore2==$(shell sed -n 's/^httpx2==//p' constraints.txt)
UNPACK = $(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target .gpu
GPU_TESTS := tests/policy/test_scoring.py tests/evaluator/test_local.py \
	tests/trainer/test_training.py tests/trainer/test_real_runs.py

ifneq ($(if $(wildcard .venv),,$(wildcard .whl/*.whl)),)
GPU_PYTHON ?= PYTHONPATH="$(CURDIR)/.gpu" $(PYTHON)
GPU_READY ?= gpu-unpack
endif
GPU_PYTHON ?= "$(BIN)/python"
GPU_READY ?= $(INSTALLED)

.PHONY: gpu gpu-bundle gpu-unpack

# The figures come even if a test fails.
gpu: export HF_HUB_OFFLINE := 1
gpu: export USE_HUB_KERNELS := 0
gpu: export HF_HUB_DISABLE_TELEMETRY := 1
gpu: $(GPU_READY)
	$(GPU_PYTHON) -m pytest --quiet -m gpu $(GPU_TESTS); tests=$$?; \
	$(GPU_PYTHON) benchmarks/training.py --size $(SIZE) $(ARGS) && exit $$tests

gpu-bundle:
	rm -rf .whl
	$(PYTHON) -m pip download --quiet --dest .whl --constraint constraints.txt --no-deps --only-binary :all: \
		--python-version $(BUNDLE_PYTHON) $(foreach n,17 28,--platform manylinux_2_$(n)_x86_64) \
		--platform manylinux2014_x86_64 $(foreach name,$(BUNDLE),'$(name)')

gpu-unpack:
	$(UNPACK) .whl/*.whl
	PYTHONPATH="$(CURDIR)/.gpu" $(UNPACK) --no-build-isolation .
