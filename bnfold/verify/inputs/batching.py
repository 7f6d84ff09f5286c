"""Split arrays that are stacked along axis 0 into batches that the model accepts."""

from collections.abc import Iterator

import numpy as np
from onnx import ValueInfoProto

from bnfold.errors import UsageError
from bnfold.ir.tensors import Array
from bnfold.verify.inputs.data_files import read_rows
from bnfold.verify.inputs.sample import Sample
from bnfold.verify.inputs.signature import InputInfos, are_dims_compatible, get_declared_dims


def split_into_batches(sample: Sample, infos: InputInfos, max_elements: int, is_first: bool) -> Iterator[Sample]:
    """Yield the batches of `sample`, with their arrays in memory.

    Args:
        sample: Its inputs that are not stacked are repeated in every batch.
        infos: The model's inputs.
        max_elements: The size above which a dynamic batch axis is split too.
        is_first: Whether no sample precedes it. Too few rows are then a wrong shape, not an incomplete last batch.
    """
    stacked, batch_size, is_static = _plan_batches(sample, infos, max_elements)
    row_count = len(sample.inputs[stacked[0]]) if stacked else 0
    if not row_count or sample.expected or (is_first and row_count < batch_size):
        yield sample._replace(inputs={name: read_rows(array, ...) for name, array in sample.inputs.items()})
        return
    unsplit = {name: read_rows(array, ...) for name, array in sample.inputs.items() if name not in stacked}
    for start in range(0, row_count, batch_size):
        rows = slice(start, start + batch_size)
        padding = max(0, rows.stop - row_count) if is_static else 0
        batch = {name: _read_batch(sample.inputs[name], rows, padding, infos[name]) for name in stacked}
        has_row_labels = sample.labels is not None and sample.labels.shape[:1] == (row_count,)
        labels = sample.labels[rows] if sample.labels is not None and has_row_labels else sample.labels
        yield Sample(sample.inputs | unsplit | batch, labels=labels, padding=padding)


def _plan_batches(sample: Sample, infos: InputInfos, max_elements: int) -> tuple[list[str], int, bool]:
    """Return the names of the inputs to split, the number of rows per batch, and whether the model fixes it."""
    arrays = {name: array for name, array in sample.inputs.items() if array.ndim}
    static_sizes = {name: size for name in arrays if (size := _get_static_batch_size(arrays[name], infos[name]))}
    dynamic = [name for name in arrays if name not in static_sizes and _has_dynamic_batch(infos[name])]
    if static_sizes:
        (row_count, batch_size), *others = {(len(arrays[name]), size) for name, size in static_sizes.items()}
        if others:
            shapes = {name: list(arrays[name].shape) for name in static_sizes}
            raise UsageError(f"the stacked arrays do not split into the same number of batches: {shapes}")
        return [*static_sizes, *(name for name in dynamic if len(arrays[name]) == row_count)], batch_size, True
    element_count = sum(array.size for array in arrays.values())
    if element_count > max_elements and len(dynamic) == len(arrays) and len(set(map(len, arrays.values()))) == 1:
        return dynamic, max(1, len(arrays[dynamic[0]]) * max_elements // element_count), False
    return [], 0, False


def _get_static_batch_size(array: Array, info: ValueInfoProto) -> int | None:
    """Return the number of rows of `array` that make one valid input, if `array` as a whole is not one."""
    dims = get_declared_dims(info)
    if dims is None or are_dims_compatible(dims, array.shape):
        return None
    if are_dims_compatible(dims, array.shape[1:]):
        return 1
    return dims[0] if dims and isinstance(dims[0], int) and are_dims_compatible(dims[1:], array.shape[1:]) else None


def _has_dynamic_batch(info: ValueInfoProto) -> bool:
    dims = get_declared_dims(info)
    return dims is None or (bool(dims) and isinstance(dims[0], str))


def _read_batch(array: Array, rows: slice, padding: int, info: ValueInfoProto) -> Array:
    batch, dims = read_rows(array, rows), get_declared_dims(info)
    if dims is not None and batch.ndim > len(dims):
        return batch[0, ...]
    return np.concatenate([batch, batch[-1:].repeat(padding, axis=0)]) if padding else batch
