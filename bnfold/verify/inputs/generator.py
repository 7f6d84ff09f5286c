"""The samples of a run: the user's data and shapes, with seeded random values for the remaining inputs."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from bnfold import limits
from bnfold.errors import UsageError
from bnfold.input_options import DEFAULT_MAX_ITEMS, InputRanges
from bnfold.ir.tensors import FLOAT_DTYPES, DType, get_float_range
from bnfold.options import CheckConfig
from bnfold.verify.inputs.distributions import STANDARD_NORMAL, Distribution
from bnfold.verify.inputs.loader import load_samples
from bnfold.verify.inputs.random_inputs import RandomInputs
from bnfold.verify.inputs.sample import Sample
from bnfold.verify.inputs.shapes import DimSizes, InputShapes, ShapeSelector
from bnfold.verify.inputs.signature import InputInfos, get_declared_dtype, resolve_input_name
from bnfold.verify.partition.model import IndexedModel


class SampleRequest(NamedTuple):
    """What the user has fixed of one sample."""

    supplied: Sample
    shapes: InputShapes
    sizes: DimSizes
    sample_index: int  # seeds the random values


class InputGenerator:
    """Proposes each sample in several shapes, since only a run shows which of them a model accepts."""

    def __init__(self, model: IndexedModel, infos: InputInfos, config: CheckConfig) -> None:
        self._model, self._infos, self._config = model, infos, config
        dtypes = {name: get_declared_dtype(info) for name, info in infos.items()}
        self._numeric_dtypes = {name: dtype for name, dtype in dtypes.items() if dtype and _is_numeric(dtype)}
        self._ranges = self._resolve_ranges(config.input_ranges)
        self._has_partial_data = self._has_padding = False
        self.shape_selector = ShapeSelector(model, infos)

    @property
    def input_source(self) -> Literal["supplied", "random", "mixed"]:
        """Where the requested samples come from. Like `notes`, it covers the requests so far."""
        if not self._config.data.items:
            return "random"
        return "mixed" if self._has_partial_data else "supplied"

    @property
    def notes(self) -> list[str]:
        notes = []
        if self._config.data.is_truncated:
            notes.append(f"only the first {DEFAULT_MAX_ITEMS} items of data were used; set samples to use more")
        if self._has_padding:
            notes.append("an incomplete batch of data was padded with copies of its last row")
        return notes

    def iterate_requests(self) -> Iterator[SampleRequest]:
        config = self._config
        if config.data.items:
            samples = load_samples(config.data.items, self._infos, [value.name for value in self._model.outputs])
            for index, sample in enumerate(itertools.islice(samples, config.samples)):
                self._has_partial_data |= len(sample.inputs) < len(self._infos)
                self._has_padding |= sample.padding > 0
                yield SampleRequest(sample, sample.shapes, {}, index)
            return
        runs = [self.shape_selector.resolve_overrides(overrides) for overrides in config.shapes or [{}]]
        for index, (run, _) in enumerate(itertools.product(runs, range(config.samples or 1))):
            yield SampleRequest(Sample({}), *run, index)

    def estimate_request_count(self) -> int:
        config = self._config
        return (config.samples or len(config.data.items) or 1) * max(1, len(config.shapes))

    def generate_samples(self, request: SampleRequest) -> Iterator[Sample]:
        """Yield completions of `request`, starting with the one that is most likely to run."""
        for shapes in self.shape_selector.propose_shapes(request.shapes, request.sizes):
            yield self.complete_sample(request.supplied, shapes, request.sample_index)

    def generate_second_shapes(self, first: InputShapes) -> Iterator[Sample]:
        """Yield samples of other shapes than `first`, if the model has dynamic sizes and only numeric inputs."""
        proposals = self.shape_selector.propose_second_shapes(first)
        samples = (self.complete_sample(Sample({}, is_extra=True), shapes, 0) for shapes in proposals)
        return (sample for sample in samples if len(sample.inputs) == len(self._infos))

    def complete_sample(
        self, supplied: Sample, shapes: InputShapes, sample_index: int, distribution: Distribution = STANDARD_NORMAL
    ) -> Sample:
        """Add a random array for each numeric input that has a shape in `shapes` and no value in `supplied`."""
        names = tuple(name for name in self._numeric_dtypes if name in shapes and name not in supplied.inputs)
        element_count = sum(math.prod(shapes[name]) for name in names)
        if element_count > limits.MAX_INPUT_ELEMENTS:
            raise UsageError(
                f"the generated inputs would have {element_count:,} elements, over the limit of "
                f"{limits.MAX_INPUT_ELEMENTS:,}: pass a smaller --shape, --data, or --no-verify"
            )
        rng = np.random.default_rng([self._config.seed, sample_index])
        random_inputs = RandomInputs(self._model, shapes, rng, distribution)
        arrays = {name: random_inputs.draw(name, self._numeric_dtypes[name], self._ranges.get(name)) for name in names}
        arrays |= supplied.inputs
        return supplied._replace(inputs={name: arrays[name] for name in self._infos if name in arrays}, generated=names)

    def _resolve_ranges(self, ranges: InputRanges) -> InputRanges:
        resolved = {}
        for key, (low, high) in ranges.items():
            name = resolve_input_name(key, self._infos)
            if name not in self._numeric_dtypes:
                numeric_inputs = list(self._numeric_dtypes)
                raise UsageError(f"--input-range names '{name}', but the model's numeric inputs are {numeric_inputs}")
            resolved[name] = _intersect_with_dtype(low, high, self._numeric_dtypes[name])
            if resolved[name][0] > resolved[name][1]:
                raise UsageError(f"input '{name}' is {self._numeric_dtypes[name]}, with no value in {low:g},{high:g}")
        return resolved


def _is_numeric(dtype: DType) -> bool:
    return dtype in FLOAT_DTYPES or dtype.kind in "iub"


def _intersect_with_dtype(low: float, high: float, dtype: DType) -> tuple[float, float]:
    if dtype in FLOAT_DTYPES:
        _, max_value = get_float_range(dtype)
        return max(low, -max_value), min(high, max_value)
    min_value, max_value = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return max(math.ceil(low), min_value), min(math.floor(high), max_value)
