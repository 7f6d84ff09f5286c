"""Turn the user's data into samples, one at a time, and validate them against the model's inputs."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from bnfold.errors import UsageError
from bnfold.input_options import LABEL_KEYS, DataFile, DataItem
from bnfold.ir.tensors import BFLOAT16, Array
from bnfold.verify.inputs.batching import split_into_batches
from bnfold.verify.inputs.data_files import read_directory, read_file
from bnfold.verify.inputs.sample import Sample
from bnfold.verify.inputs.signature import InputInfos, get_declared_dtype, validate_shape

MAX_BATCH_ELEMENTS = 2**26  # 445 images of 3x224x224


def load_samples(
    items: Iterable[DataItem],
    infos: InputInfos,
    output_names: Sequence[str],
    labels: DataItem = None,
    max_batch_elements: int = MAX_BATCH_ELEMENTS,
) -> Iterator[Sample]:
    """Yield a sample for each batch. It may lack some inputs. Items and files are read on demand.

    Args:
        items: From `parse_data` or `stream_data`.
        infos: The model's inputs.
        output_names: The model's outputs, which a test_data_set may have values for.
        labels: From `parse_labels`: one row for each example of all items. They replace the items' own labels.
        max_batch_elements: The size above which an item is split along a dynamic axis 0.
    """
    input_names = list(infos)
    samples = (
        sample for item in _group_items(items, input_names) for sample in _read_item(item, input_names, output_names)
    )
    for index, sample in enumerate(samples if labels is None else _assign_labels(samples, labels)):
        for batch in split_into_batches(sample, infos, max_batch_elements, is_first=index == 0):
            yield batch._replace(inputs={name: _convert(array, infos[name]) for name, array in batch.inputs.items()})


def _group_items(items: Iterable[DataItem], input_names: list[str]) -> Iterator[DataItem]:
    """Join the items that make one sample: NAME=file arguments, or a list such as a DataLoader's [images, labels]."""
    if isinstance(items, Sequence) and _is_single_sample(items, input_names):
        items = [tuple(items)]
    arrays: dict[str, Array] = {}
    for item in items:
        input_name = item.input_name if isinstance(item, DataFile) else None
        if arrays and (not input_name or input_name in arrays):
            yield arrays
            arrays = {}
        if input_name:
            arrays[input_name] = _read_named_array(item, [input_name])
        else:
            yield item
    if arrays:
        yield arrays


def _is_single_sample(items: Sequence[DataItem], input_names: list[str]) -> bool:
    """Whether `items` are several arrays that cannot each be a sample."""
    if len(items) < 2 or not all(isinstance(item, np.ndarray) for item in items):
        return False
    return len(input_names) > 1 or len({(array.ndim, array.dtype) for array in items}) > 1


def _read_named_array(file: DataFile, keys: Sequence[str]) -> Any:
    """Return the file's only array, or the one under the first of `keys` that it has."""
    content = read_file(file.path)
    if not isinstance(content, dict):
        return content
    if content.keys().isdisjoint(keys):
        raise UsageError(f"{file.path} has no array '{keys[0]}', only {list(content)}")
    return next(content[key] for key in keys if key in content)


def _read_item(item: DataItem, input_names: list[str], output_names: Sequence[str]) -> Iterator[Sample]:
    if not isinstance(item, DataFile):
        yield _create_sample(item, input_names)
    elif item.path.is_dir():
        for content, expected in read_directory(item.path, input_names, output_names):
            yield _create_sample(content, input_names)._replace(expected=expected)
    else:
        yield _create_sample(read_file(item.path), input_names)


def _create_sample(content: Any, input_names: list[str]) -> Sample:
    """Separate the inputs from the labels. Other entries are ignored, unless one may be a mistyped input name."""
    if isinstance(content, dict):
        arrays = content
        labels = next((content[key] for key in LABEL_KEYS if key in content and key not in input_names), None)
    elif isinstance(content, tuple):
        arrays = dict(zip(input_names, content, strict=False))
        labels = next(iter(content[len(input_names) :]), None)
    elif len(input_names) == 1:
        arrays, labels = {input_names[0]: content}, None
    else:
        raise UsageError(f"the data is one array, but the model's inputs are {input_names}: use NAME=file or a dict")
    inputs = {name: arrays[name] for name in input_names if name in arrays}
    if len(inputs) < len(input_names) and (len(inputs) < len(arrays) or not arrays):
        raise UsageError(f"the data is for {list(arrays)}, but the model's inputs are {input_names}")
    for name in (name for name, array in inputs.items() if array is None):
        raise UsageError(f"the data for input '{name}' is not an array")
    return Sample(inputs, labels=labels)


def _assign_labels(samples: Iterator[Sample], labels: DataItem) -> Iterator[Sample]:
    """Read one sample ahead, so that a count mismatch is reported before the last sample is run."""
    labels = np.array(_read_named_array(labels, LABEL_KEYS) if isinstance(labels, DataFile) else labels, ndmin=1)
    end = 0
    for sample, next_sample in itertools.pairwise(itertools.chain(samples, [None])):
        assert sample
        start, end = end, end + sample.example_count
        if end > len(labels) or (next_sample is None and end < len(labels)):
            example_count = f"at least {end}" if next_sample else end
            raise UsageError(f"there are {len(labels)} labels, but the data has {example_count} examples")
        yield sample._replace(labels=labels[start:end])


def _convert(array: Array, info: ValueInfoProto) -> Array:
    dtype = get_declared_dtype(info)
    if dtype is None:
        raise UsageError(f"input '{info.name}' is not a tensor, so it cannot be supplied as data")
    # No file format stores bfloat16, and numpy has several string dtypes.
    is_substitute = (dtype == BFLOAT16 and array.dtype == np.float32) or (dtype.kind, array.dtype.kind) == ("O", "U")
    if array.dtype.name != dtype.name and not is_substitute:
        raise UsageError(f"input '{info.name}' must have dtype {dtype.name}, got {array.dtype.name}: convert the data")
    validate_shape(info, array.shape)
    return array.astype(dtype, order="C", copy=False)
