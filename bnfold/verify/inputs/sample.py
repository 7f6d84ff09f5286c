"""The inputs of one inference."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from bnfold.ir.tensors import FLOAT_DTYPES, Array
from bnfold.verify.inputs.signature import get_declared_dtype
from bnfold.verify.partition.model import IndexedModel


class Sample(NamedTuple):
    inputs: dict[str, Array]  # by the original's input names, in their order
    expected: Mapping[str, Any] = {}  # outputs that came with the data
    is_extra: bool = False  # the user did not request it, so the user's tolerances need not hold on it
    labels: Array | None = None
    padding: int = 0  # the number of last rows that only fill up a static batch size
    generated: tuple[str, ...] = ()  # the names of the inputs that are random

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.inputs.items()}

    @property
    def example_count(self) -> int:
        """The size of axis 0 of the first input that has one, without the padding."""
        return next((len(array) for array in self.inputs.values() if array.ndim), 1) - self.padding

    def create_feed(self, model: IndexedModel) -> dict[str, Array]:
        """Assign the arrays to the inputs of `model` by position, and cast floats to the dtypes that it declares."""
        feed = {}
        for info, array in zip(model.stored.proto.graph.input, self.inputs.values(), strict=True):
            dtype = get_declared_dtype(info)
            feed[info.name] = array.astype(dtype, copy=False) if dtype in FLOAT_DTYPES else array
        return feed
