"""Create onnxruntime sessions that run a model as written and memory-map its weights from their files."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, TensorProto

from bnfold.ir.tensors import to_numpy_dtype
from bnfold.runtime import float32_fallback
from bnfold.runtime.providers import ExecutionProvider, RunError
from bnfold.storage.model import StoredModel, copy_proto
from bnfold.storage.paths import is_utf8
from bnfold.storage.payloads import FileRangePayload, Payload

DATA_DIRECTORY_KEY = "session.model_external_initializers_file_folder_path"

_MISSING_KERNEL = re.compile(r"Could not find an implementation for (\w+)|Provider type for (\w+) node .* is not set")
_UNKNOWN_OPERATOR = re.compile(r"(\w+)\(-?\d+\) is not a registered|No Op registered for (\w+)")
_MAX_SMALL_NODES, _MAX_SMALL_ELEMENTS = 64, 1 << 17


class UnsupportedDtypeError(Exception):
    """The provider has no kernel for `data_type`. See `retry_with_float32_fallback`."""

    def __init__(self, data_type: int) -> None:
        self.data_type = data_type


class SessionFactory:
    """Creates sessions on `provider`, from any thread. The element types in `as_float32` are converted to float32."""

    def __init__(self, provider: ExecutionProvider, as_float32: Iterable[int] = ()) -> None:
        self.provider = provider
        self.as_float32 = set(as_float32)
        self._converted_dtypes = set(map(to_numpy_dtype, self.as_float32))
        self._find_data_directory = functools.cache(_find_data_directory)

    def create_session(
        self, model: StoredModel, proto: ModelProto, optimized: bool = False, single_threaded: bool = False
    ) -> Any:
        """Return an InferenceSession for `proto`, a copy of all or part of `model` that this call modifies."""
        if self.as_float32:
            float32_fallback.to_float32(model, proto, self.as_float32)
        options = self._create_options(optimized, single_threaded)
        options.add_session_config_entry(DATA_DIRECTORY_KEY, self._set_external_data(model, proto))
        try:
            return self.provider.create_session(proto.SerializeToString(), options)
        except RunError as error:
            used_types = float32_fallback.collect_element_types(proto) - self.as_float32
            convertible_types = used_types & {TensorProto.DOUBLE, TensorProto.FLOAT16}
            if convertible_types and _MISSING_KERNEL.search(str(error)):
                raise UnsupportedDtypeError(max(convertible_types)) from None
            raise

    def cast_input(self, array: Any) -> Any:
        """Return `array` in the dtype that this factory's sessions take for it."""
        is_converted = self.as_float32 and isinstance(array, np.ndarray) and array.dtype in self._converted_dtypes
        return array.astype(np.float32) if is_converted else array

    def _set_external_data(self, model: StoredModel, proto: ModelProto) -> str:
        """Point the tensors of `proto` at their byte ranges, and return the directory that locations are relative to.

        onnxruntime memory-maps ranges of any file below one directory, including an .onnx file. It accepts only UTF-8
        paths, so weights at any other path are copied into `proto`.
        """
        directory = self._find_data_directory(model)
        if directory is None:
            for tensor, payload in model.iter_payload_tensors(proto):
                tensor.raw_data = payload.read_bytes()
            return os.sep

        def locate(payload: Payload) -> tuple[str, int]:
            assert isinstance(payload, FileRangePayload)
            return str(payload.file.path).removeprefix(directory).lstrip(os.sep), payload.offset

        model.set_external_data(proto, locate)
        return directory

    def _create_options(self, optimized: bool, single_threaded: bool) -> Any:
        options = self.provider.create_session_options()
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        # The two models run concurrently, so each gets half of the cores and idle threads do not spin.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.intra_op_num_threads = 1 if single_threaded else max(1, (os.process_cpu_count() or 1) // 2)
        if optimized:
            # Without VNNI, the x86 uint8 x int8 kernels can saturate, which is no error of the model.
            options.add_session_config_entry("session.x64quantprecision", "1")
        else:
            # With graph optimizations on, onnxruntime would fold the original itself.
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        return options


class ModelRunner:
    """Runs the whole of `proto`, which was read as `model`. The first run creates the session that later runs reuse."""

    def __init__(self, factory: SessionFactory, model: StoredModel, proto: ModelProto, optimized: bool = False) -> None:
        self._factory, self._model, self._proto, self._optimized = factory, model, proto, optimized
        self._session: Any = None

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        """Return the graph outputs, or raise RunError."""
        factory = self._factory
        if self._session is None:
            session = self._create_session(is_small(len(self._proto.graph.node), feed.values()))
            factory.provider.require_used(session)
            self._session = session
        return factory.provider.run(self._session, {name: factory.cast_input(array) for name, array in feed.items()})

    def can_load(self) -> bool:
        try:
            return bool(self._session or self._create_session(single_threaded=True))
        except RunError:
            return False

    def _create_session(self, single_threaded: bool) -> Any:
        return self._factory.create_session(self._model, copy_proto(self._proto), self._optimized, single_threaded)


def retry_with_float32_fallback[T](function: Callable[[SessionFactory], T], factory: SessionFactory) -> T:
    """Return `function(factory)`. After each UnsupportedDtypeError, repeat the call with that dtype as float32."""
    while True:
        try:
            return function(factory)
        except UnsupportedDtypeError as error:
            factory = SessionFactory(factory.provider, {*factory.as_float32, error.data_type})


def is_small(node_count: int, inputs: Iterable[Any]) -> bool:
    """Whether a run is so short that starting a thread pool would cost more than it saves."""
    return node_count < _MAX_SMALL_NODES and sum(getattr(array, "size", 0) for array in inputs) < _MAX_SMALL_ELEMENTS


def find_missing_operator(error: RunError) -> str | None:
    """Return the operator type that onnxruntime does not implement, if that caused `error`."""
    match = _UNKNOWN_OPERATOR.search(str(error)) or _MISSING_KERNEL.search(str(error))
    return next(filter(None, match.groups())) if match else None


def _find_data_directory(model: StoredModel) -> str | None:
    """Return the deepest directory above all weight files of `model`, or None if one of their paths is not UTF-8."""
    files = {payload.file for payload in model.payloads if isinstance(payload, FileRangePayload)}
    if not all(is_utf8(str(file.path)) for file in files):
        return None
    return os.path.commonpath([file.path.parent for file in files]) if files else os.sep
