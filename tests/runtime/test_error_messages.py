"""The classification of onnxruntime's error messages."""

import pytest

from bnfold.runtime import wheels
from bnfold.runtime.error_messages import CUDA, TENSORRT, Cause, diagnose_environment_error, diagnose_missing_provider
from bnfold.runtime.providers import CPU


@pytest.mark.parametrize(
    ("provider_name", "message", "cause"),
    [
        (CUDA, "Failed to load library with error: libcudnn.so.9: cannot open shared object file", Cause.MISSING_CUDNN),
        (CUDA, "cuDNN is unavailable or disabled for CUDA Execution Provider", Cause.MISSING_CUDNN),
        (CUDA, 'providers_cuda.dll" which depends on "cudnn64_9.dll" which is missing', Cause.MISSING_CUDNN),
        (CUDA, "libcublasLt.so.13: cannot open shared object file", Cause.MISSING_CUDA_LIBRARY),
        (TENSORRT, "libnvinfer.so.10: cannot open shared object file", Cause.MISSING_TENSORRT),
        (TENSORRT, "Please install TensorRT libraries as mentioned in the GPU requirements", Cause.MISSING_TENSORRT),
        (CUDA, "CUDA failure 2: out of memory", Cause.OUT_OF_MEMORY),
        (CPU, "std::bad_alloc", Cause.OUT_OF_MEMORY),
    ],
)
def test_diagnose_environment_error_finds_cause(provider_name, message, cause):
    assert cause in [diagnosis.cause for diagnosis in diagnose_environment_error(provider_name, message)]


def test_diagnose_environment_error_ignores_model_error():
    assert diagnose_environment_error(CUDA, "Reshape node: the input cannot be reshaped to the requested shape") == []


@pytest.mark.parametrize(("has_conflict", "cause"), [(False, Cause.CPU_WHEEL), (True, Cause.CONFLICTING_WHEELS)])
def test_diagnose_missing_provider_identifies_installed_wheel(has_conflict, cause, monkeypatch):
    monkeypatch.setattr(wheels, "has_conflict", lambda: has_conflict)
    assert diagnose_missing_provider(CUDA, [CPU]).cause is cause
