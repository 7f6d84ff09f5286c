"""Create and run sessions on the requested execution provider, or raise an error that names the cause.

onnxruntime falls back to the CPU silently in four cases: the provider is missing or fails to load; the session
constructor retries; `run` retries; a node has no kernel. This module rejects the first three, and placement.py
the fourth.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnxruntime as ort
from onnx import parser

from bnfold.errors import UnverifiedError, UsageError
from bnfold.runtime import error_messages, plugins, timeout
from bnfold.runtime.error_messages import CUDA, TENSORRT, Cause, Diagnosis, clean_message

CPU = "CPUExecutionProvider"
_OPENVINO = "OpenVINOExecutionProvider"
_BUILT_IN_PROVIDERS = ort.get_available_providers()  # read at import, because it also lists registered plugins

# The provider options that make float32 operators compute in float32. With TF32, which has a 10-bit mantissa, correct
# folds differ by up to 2e-2. cuDNN's default algorithm search is based on timing, and so is not deterministic.
_FULL_PRECISION_OPTIONS = {
    CUDA: {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"},
    TENSORRT: {"trt_fp16_enable": "False", "trt_int8_enable": "False"},
    "CoreMLExecutionProvider": {"ModelFormat": "MLProgram", "AllowLowPrecisionAccumulationOnGPU": "0"},
    _OPENVINO: {"device_type": "CPU", "precision": "FP32"},
    "QNNExecutionProvider": {"enable_htp_fp16_precision": "0"},
    "WebGpuExecutionProvider": {"enableMatmulFp32Accumulation": "1"},
}
# OpenVINO's plugin ignores the options of the built-in provider.
_OPENVINO_PLUGIN_OPTIONS = {
    "load_config": '{"CPU": {"INFERENCE_PRECISION_HINT": "f32"}, "GPU": {"INFERENCE_PRECISION_HINT": "f32"}}'
}
_TRIVIAL_MODEL = '<ir_version: 10, opset_import: ["": 18]> g (float[1] x) => (float[1] y) {y = Relu(x)}'
_STDERR = 2
_MAX_LOG_BYTES = 1 << 16


class RunError(Exception):
    """onnxruntime rejected a model, or failed while running it."""


class ProviderError(UnverifiedError):
    """A provider did not run. `causes` says why."""

    def __init__(self, provider_name: str, *diagnoses: Diagnosis) -> None:
        descriptions = ", and ".join(diagnosis.description for diagnosis in diagnoses)
        super().__init__(f"{provider_name} did not run: {descriptions}")
        self.causes = {diagnosis.cause for diagnosis in diagnoses}


class NodeAssignment(NamedTuple):
    """A node's name and operator, and the provider that onnxruntime assigned it to."""

    name: str
    op: str
    provider: str


class ExecutionProvider:
    """An execution provider. `exact` selects full precision in place of the provider's default options."""

    def __init__(self, requested_name: str, custom_ops: Sequence[str], timeout: float, exact: bool) -> None:
        self.custom_ops, self.timeout = custom_ops, timeout
        self.name, self._device = _resolve_provider(requested_name)
        self.is_cpu = self.name == CPU
        self._provider_options = _get_full_precision_options(self.name, self._device is not None) if exact else {}
        if self.name == TENSORRT and exact:
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # TensorRT has no provider option for TF32
        if self.name in (CUDA, TENSORRT):
            ort.preload_dlls()
        if self._device is not None:
            self._initialize_device()

    def create_session_options(self) -> Any:
        """Return new SessionOptions, with the custom operator libraries registered."""
        options = ort.SessionOptions()
        options.log_severity_level = 4
        if not self.is_cpu:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        for library in self.custom_ops:
            try:
                options.register_custom_ops_library(library)
            except Exception as error:
                raise UsageError(f"cannot load the custom operators in {library}: {clean_message(error)}") from None
        return options

    def create_session(self, model: bytes | str, options: Any) -> Any:
        """Return an InferenceSession on this provider for a serialized model or a path."""
        log_offset = None if self.is_cpu else _get_log_offset()
        try:
            if self._device is None:
                providers = [(self.name, self._provider_options)]
            else:
                providers = None
                options.add_provider_for_devices([self._device], self._provider_options)
            session = ort.InferenceSession(model, options, providers, enable_fallback=False)
        except Exception as error:  # onnxruntime's exceptions have no common base class
            raise self._translate_error(error) from None
        if self.name not in session.get_providers():
            raise ProviderError(self.name, *error_messages.diagnose_load_failure(self.name, _read_log(log_offset)))
        return session

    def run(self, session: Any, feed: Mapping[str, Any]) -> list[Any]:
        """Run one inference, subject to the timeout."""
        try:
            with timeout.limit_duration(self.timeout):
                return list(session.run(None, feed))
        except Exception as error:
            raise self._translate_error(error) from None

    def get_node_assignments(self, session: Any) -> list[NodeAssignment]:
        """Return onnxruntime's record of each node's provider. It is empty on the CPU provider."""
        if self.is_cpu:
            return []
        return [
            NodeAssignment(node.name, node.op_type, partition.ep_name)
            for partition in session.get_provider_graph_assignment_info()
            for node in partition.get_nodes()
        ]

    def require_used(self, session: Any) -> None:
        """Raise ProviderError unless at least one node of `session` is assigned to this provider."""
        if not self.is_cpu and all(node.provider != self.name for node in self.get_node_assignments(session)):
            diagnosis = Diagnosis(Cause.NO_ASSIGNED_NODES, "onnxruntime assigned every node to the CPU")
            raise ProviderError(self.name, diagnosis)

    def _initialize_device(self) -> None:
        """A plugin opens its device in the first session. A trivial model separates that failure from a model's."""
        try:
            self.create_session(parser.parse_model(_TRIVIAL_MODEL).SerializeToString(), self.create_session_options())
        except RunError as error:
            raise ProviderError(
                self.name, Diagnosis(Cause.LOAD_FAILURE, f"its device failed to open: {error}")
            ) from None

    def _translate_error(self, error: Exception) -> ProviderError | RunError:
        """Separate errors of the environment from errors of the model, which can decide a verdict."""
        diagnoses = error_messages.diagnose_environment_error(self.name, f"{type(error).__name__} {error}")
        return ProviderError(self.name, *diagnoses) if diagnoses else RunError(clean_message(error))


def _resolve_provider(requested_name: str) -> tuple[str, Any | None]:
    """Return the provider's full name, and its device if it is a plugin. A built-in provider takes precedence."""
    known_names = {plugins.normalize_name(name): name for name in ort.get_all_providers()}
    name = known_names.get(plugins.normalize_name(requested_name), requested_name)
    if name in _BUILT_IN_PROVIDERS:
        return name, None
    module_name = plugins.find_plugin_module(requested_name)
    if module_name is None:
        available_names = [*_BUILT_IN_PROVIDERS, *map(plugins.normalize_name, plugins.list_plugin_modules())]
        raise ProviderError(name, error_messages.diagnose_missing_provider(name, available_names))
    try:
        name = plugins.register_plugin(module_name)
    except Exception as error:
        description = f"the plugin {module_name} failed to load: {clean_message(error)}"
        raise ProviderError(name, Diagnosis(Cause.LOAD_FAILURE, description)) from None
    device = plugins.select_device(name)
    if device is None:
        description = f"the plugin {module_name} found no device; check that the hardware and its driver are installed"
        raise ProviderError(name, Diagnosis(Cause.NO_DEVICE, description))
    return name, device


def _get_full_precision_options(provider_name: str, is_plugin: bool) -> dict[str, str]:
    if is_plugin and provider_name == _OPENVINO:
        return _OPENVINO_PLUGIN_OPTIONS
    return _FULL_PRECISION_OPTIONS.get(provider_name, {})


def _get_log_offset() -> int | None:
    """Return the size of standard error, which is a file in the worker process, or None if it is not seekable."""
    try:
        return os.lseek(_STDERR, 0, os.SEEK_END)
    except OSError:
        return None


def _read_log(offset: int | None) -> str:
    if offset is None:
        return ""
    os.lseek(_STDERR, offset, os.SEEK_SET)
    return os.read(_STDERR, _MAX_LOG_BYTES).decode(errors="replace")
