BIN := .venv/bin
BENCH := .venv-bench/bin/python
CORPUS ?= benchmarks/models
MODELS ?= $(CORPUS)/torchscript $(CORPUS)/dynamo $(CORPUS)/keras
GPU_MODELS ?= $(CORPUS)/torchscript
export ORT_DISABLE_TELEMETRY ?= 1

# onnxruntime has no wheel for Python 3.15, so every environment uses 3.14: python3.14 if it runs, otherwise uv's.
PYTHON ?= python3.14
define create_venv
	if $(PYTHON) -c '' 2>/dev/null; then $(PYTHON) -m venv --clear $(1); else \
	  export PATH="$$PATH:$(CURDIR)/.venv-uv/bin"; \
	  command -v uv >/dev/null || { python3 -m venv .venv-uv && .venv-uv/bin/pip $(INSTALL) uv; } && \
	  uv venv --quiet --clear --seed --python 3.14 $(1); fi
endef
INSTALL := install --quiet --only-binary :all: -c constraints.txt

VULKAN := $(CURDIR)/.venv-vulkan/driver
SOFTWARE_VULKAN := LD_LIBRARY_PATH=$(VULKAN)/lib VK_DRIVER_FILES=$(VULKAN)/share/vulkan/icd.d \
  ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1

.PHONY: demo test test-webgpu test-torch test-gpu-wheel bench corpus bench-speed bench-gains bench-int8 bench-gpu

demo: .venv/ready
	$(BIN)/bnfold fold sample_models/repvgg.onnx

test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q

# The tests of a real provider other than the CPU. They need no GPU: WebGPU runs on Mesa's software Vulkan driver.
test-webgpu: .venv-webgpu/ready .venv-vulkan/ready
	$(SOFTWARE_VULKAN) BNFOLD_TEST_PROVIDER=webgpu .venv-webgpu/bin/pytest -q tests/runtime

# The tests that `make test` skips because they need the export extra, and the example that uses it.
test-torch: .venv-torch/ready
	.venv-torch/bin/pytest -q $$(grep -rl --include='test_*.py' importorskip tests)
	.venv-torch/bin/python examples/export_pipeline.py

# Installs bnfold-gpu. With a GPU this runs the tests on CUDA; without one, it tests that CUDA is rejected.
test-gpu-wheel: .venv-cuda/ready
	.venv-cuda/bin/pip check
	.venv-cuda/bin/pytest -q tests/runtime

# The figures in docs/performance.md. MODELS="a.onnx directory" measures your own models.
bench: bench-speed bench-gains bench-int8

corpus: .venv-bench/ready
	$(BENCH) benchmarks/export.py $(CORPUS)
	$(BENCH) benchmarks/export_keras.py $(CORPUS)

bench-speed: .venv-bench/ready $(MODELS)
	$(BENCH) benchmarks/speed.py $(MODELS)

bench-gains: corpus
	$(BENCH) benchmarks/gains.py left $(addprefix $(CORPUS)/,torchscript dynamo torchscript-default dynamo-default keras)
	$(BENCH) benchmarks/gains.py latency $(CORPUS)/torchscript $(CORPUS)/dynamo-default $(CORPUS)/keras

bench-int8: .venv-bench/ready
	$(BENCH) benchmarks/int8.py $(CORPUS)/trained

# The figures in docs/cuda.md. PROVIDER=webgpu runs on the software driver; EXTRA_MODELS adds files or directories.
PROVIDER ?= cuda
bench-gpu: .venv-$(PROVIDER)/ready $(if $(filter webgpu,$(PROVIDER)),.venv-vulkan/ready) $(GPU_MODELS)
	$(if $(filter webgpu,$(PROVIDER)),$(SOFTWARE_VULKAN)) .venv-$(PROVIDER)/bin/python benchmarks/gpu.py \
	  --provider $(PROVIDER) $(GPU_OPTIONS) $(GPU_MODELS) $(EXTRA_MODELS)

$(CORPUS)/torchscript $(CORPUS)/dynamo $(CORPUS)/keras: corpus

.venv-bench/ready: pyproject.toml constraints.txt
	@$(call create_venv,.venv-bench)
	grep -v '^numpy==' constraints.txt > .venv-bench/constraints.txt  # openvino requires an older numpy
	.venv-bench/bin/pip $(subst constraints.txt,.venv-bench/constraints.txt,$(INSTALL)) -e '.[bench]'
	touch $@

.venv/ready: pyproject.toml constraints.txt
	@$(call create_venv,.venv)
	$(BIN)/pip $(INSTALL) -e '.[dev]'
	touch $@

.venv-torch/ready: pyproject.toml constraints.txt
	@$(call create_venv,.venv-torch)
	.venv-torch/bin/pip $(INSTALL) -e '.[export]' pytest
	touch $@

.venv-cuda/ready: packaging/gpu/pyproject.toml constraints.txt
	@$(call create_venv,.venv-cuda)
	.venv-cuda/bin/pip $(INSTALL) './packaging/gpu[cuda]' pytest
	touch $@

.venv-webgpu/ready: pyproject.toml constraints.txt
	@$(call create_venv,.venv-webgpu)
	.venv-webgpu/bin/pip $(INSTALL) -e . onnxruntime-ep-webgpu pytest
	touch $@

# The Vulkan loader and driver come from conda-forge, because WebGPU finds no adapter with Debian 12's Mesa.
.venv-vulkan/ready:
	@command -v micromamba >/dev/null || { echo "micromamba is required to install the Vulkan driver" >&2; exit 1; }
	micromamba create --yes --quiet --root-prefix $(CURDIR)/.venv-vulkan --prefix $(VULKAN) \
	  --override-channels --channel conda-forge libvulkan-loader mesa-lavapipe
	touch $@
