"""Classify onnxruntime's error messages, and describe the cause and its fix."""

import ctypes
import enum
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from bnfold.runtime import wheels

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"

_INSTALL_CUDA_LIBRARIES = "pip install 'onnxruntime-gpu[cuda,cudnn]'"
_MAX_MESSAGE_LENGTH = 400

_OUT_OF_MEMORY = re.compile(
    r"failed to allocate|out of memory|bad[_ ]alloc|ALLOC_FAILED|ErrorMemoryAllocation|smaller than requested bytes",
    re.IGNORECASE,
)
_NO_LIBRARY = re.compile(r"(lib(?!cuda\.)[\w.+-]+): cannot open shared object|\"(\w+\.dll)\" which is missing")
_NO_CUDNN = re.compile(r"cudnn.{0,60}(unavailable|not (be )?(found|loaded|available))|load.{0,30}cudnn", re.IGNORECASE)
_NO_TENSORRT = re.compile(r"install TensorRT libraries|nv(infer|onnxparser)\S* (cannot open|which is missing)")
_DEVICE_FAILURE = re.compile(r"(CUDA|CUDNN|CUBLAS) failure|Failed to load (shared )?library")


class Cause(enum.Enum):
    """Why a provider did not run. No cause implies that a model is wrong."""

    NOT_INSTALLED = enum.auto()
    CPU_WHEEL = enum.auto()
    CONFLICTING_WHEELS = enum.auto()
    MISSING_CUDA_LIBRARY = enum.auto()
    MISSING_CUDNN = enum.auto()
    MISSING_TENSORRT = enum.auto()
    NO_DEVICE = enum.auto()
    LOAD_FAILURE = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    NO_ASSIGNED_NODES = enum.auto()


class Diagnosis(NamedTuple):
    """A cause, and its description for the user."""

    cause: Cause
    description: str


_WHEEL_CONFLICT = Diagnosis(Cause.CONFLICTING_WHEELS, wheels.CONFLICT_MESSAGE)


def clean_message(error: object) -> str:
    """Return onnxruntime's message on one line, without status codes and C++ source locations."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\x1b\[[\d;]*m", "", str(error))
    text = re.sub(r"\S+\.(cc|h|cpp):\d+ ((\S+ ){0,3}?[\w:<>]+\(.*?\)( const)?( \[with .*?\])? )?", "", text)
    text = re.sub(r"onnxruntime::\S+\(.*?<lambda.*? was false\. ", "", text)
    return " ".join(text.split())[:_MAX_MESSAGE_LENGTH]


def diagnose_environment_error(provider_name: str, message: str) -> list[Diagnosis]:
    """Return the causes of an error that lie in the environment. The list is empty if the model caused it."""
    if _OUT_OF_MEMORY.search(message):
        return [Diagnosis(Cause.OUT_OF_MEMORY, "it ran out of memory; free memory, or pass a smaller --shape")]
    if provider_name in (CUDA, TENSORRT) and (_DEVICE_FAILURE.search(message) or _diagnose_missing_library(message)):
        return diagnose_load_failure(provider_name, message)
    return []


def diagnose_missing_provider(provider_name: str, available_names: Sequence[str]) -> Diagnosis:
    """Return why the provider is not among `available_names`."""
    if provider_name not in (CUDA, TENSORRT):
        return Diagnosis(Cause.NOT_INSTALLED, f"it is not installed; the providers are {', '.join(available_names)}")
    if wheels.has_conflict():
        return _WHEEL_CONFLICT
    return Diagnosis(Cause.CPU_WHEEL, f"onnxruntime's CPU wheel is installed; {wheels.INSTALL_GPU_WHEEL}")


def diagnose_load_failure(provider_name: str, log: str) -> list[Diagnosis]:
    """Return why an installed provider failed to start, given onnxruntime's `log` output."""
    diagnoses = []
    if provider_name in (CUDA, TENSORRT):
        if not has_cuda_device():
            description = "no CUDA device or NVIDIA driver was found (see nvidia-smi and CUDA_VISIBLE_DEVICES)"
            diagnoses.append(Diagnosis(Cause.NO_DEVICE, description))
        if missing_library := _diagnose_missing_library(log):
            diagnoses.append(missing_library)
        if wheels.has_conflict():
            diagnoses.append(_WHEEL_CONFLICT)
    return diagnoses or [Diagnosis(Cause.LOAD_FAILURE, clean_message(log) or "it failed to load")]


def _diagnose_missing_library(message: str) -> Diagnosis | None:
    match = _NO_LIBRARY.search(message)
    library = match[1] or match[2] if match else ""
    if _NO_TENSORRT.search(message):
        description = "TensorRT is missing (install it, and add its lib directory to the library path)"
        return Diagnosis(Cause.MISSING_TENSORRT, description)
    if "cudnn" in library or _NO_CUDNN.search(message):
        description = f"cuDNN is missing ({_INSTALL_CUDA_LIBRARIES}, or add your cuDNN to the library path)"
        return Diagnosis(Cause.MISSING_CUDNN, description)
    if library:
        description = f"the CUDA library {library} is missing ({_INSTALL_CUDA_LIBRARIES})"
        return Diagnosis(Cause.MISSING_CUDA_LIBRARY, description)
    return None


def has_cuda_device() -> bool:
    """Return whether the NVIDIA driver loads and reports at least one device."""
    device_count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return not driver.cuInit(0) and not driver.cuDeviceGetCount(ctypes.byref(device_count)) and device_count.value > 0
