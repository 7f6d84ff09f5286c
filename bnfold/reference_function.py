"""Call the function or torch module that a model was exported from. torch is used only if the caller imported it."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bnfold.input_options import to_array

type Function = Callable[..., Any]


class FunctionResult(NamedTuple):
    outputs: Sequence[Any] = ()  # arrays, flattened in the order in which exporters list them
    error: str = ""  # what the function raised


def call_function(function: Function, requires_tensors: bool, arrays: Sequence[Any]) -> FunctionResult:
    """Pass copies of `arrays` by position: as tensors to a module or if `requires_tensors`, else as either works."""
    callers = [_call_with_arrays]
    if torch := sys.modules.get("torch"):
        requires_tensors = requires_tensors or isinstance(function, torch.nn.Module)
        callers = [_call_with_tensors] if requires_tensors else [_call_with_arrays, _call_with_tensors]
    errors = []
    for caller in callers:
        try:
            return FunctionResult(list(_flatten(caller(function, [array.copy() for array in arrays]))))
        except Exception as error:  # from the caller's code, which may raise anything
            errors.append(f"{type(error).__name__}: {error}")
    return FunctionResult(error="; ".join(dict.fromkeys(errors)))


def _call_with_arrays(function: Function, arrays: list[Any]) -> Any:
    return function(*arrays)


def _call_with_tensors(function: Any, arrays: list[Any]) -> Any:
    torch = sys.modules["torch"]
    is_module = isinstance(function, torch.nn.Module)
    weight = next(itertools.chain(function.parameters(), function.buffers()), None) if is_module else None
    tensors = [_to_tensor(torch, array).to("cpu" if weight is None else weight.device) for array in arrays]
    with torch.no_grad(), _use_eval_mode(function) if is_module else contextlib.nullcontext():
        return function(*tensors)


def _to_tensor(torch: Any, array: Any) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype("float32")).bfloat16()
    return torch.from_numpy(array)


@contextlib.contextmanager
def _use_eval_mode(module: Any) -> Iterator[None]:
    """Match the export. In training mode, a call would also update the module's running statistics."""
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    try:
        with contextlib.suppress(NotImplementedError):  # the mode of an ExportedProgram's module is fixed
            module.eval()
        yield
    finally:
        for submodule, was_training in modes:
            submodule.training = was_training


def _flatten(result: Any) -> Iterator[Any]:
    if isinstance(result, Mapping | list | tuple):
        for element in result.values() if isinstance(result, Mapping) else result:
            yield from _flatten(element)
    elif result is not None:
        array = to_array(result)
        if array is None:
            raise TypeError(f"the result has a {type(result).__name__}, which is not an array")
        yield array
