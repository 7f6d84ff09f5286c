"""Select the sizes of dynamic input axes."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from bnfold.errors import UsageError
from bnfold.input_options import ShapeOverrides
from bnfold.ir.graph import BATCH_NORM, Node, Value
from bnfold.ir.layers import LAYER_OPS, WEIGHT, get_layer_layout
from bnfold.ir.tensors import DType
from bnfold.verify.inputs.signature import Dims, InputInfos, get_declared_dims, resolve_input_name, validate_shape
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.op_properties import ELEMENTWISE_OPS

type InputShapes = dict[str, tuple[int, ...]]  # by input name
type DynamicDim = str | tuple[str, int]  # its name, or its input and axis if it has none
type DimSizes = dict[DynamicDim, int]

_DEFAULT_BATCH_SIZE, _DEFAULT_SIZE = 3, 64
_FALLBACK_SIZES = (224, 256, 32, 28, 128, 112, 299, 512, 16, 8, 16000)
_MAX_BATCHED_ELEMENTS = 2**16  # above this, the first sample has a batch size of 1
_MAX_FALLBACK_ELEMENTS = 2**22
_MAX_VARIED_DIMS = 8
_MAX_STRIDE = 32
_MAX_SEARCH_DEPTH = 8  # from a value to its first layer
# Under repeated halving, 33 stays odd when rounded up and 63 when rounded down. The later entries are for models
# that need larger sizes, or multiples of their stride.
_SECOND_SIZES = ((33, 63, 47), (97, 127, 47), (96, 32, 48), (128, 192, 48))


class LayerRequirement(NamedTuple):
    """What a layer requires of its input."""

    min_rank: int
    channel_axis: int
    channel_count: int
    dtype: DType


def infer_layer_requirement(model: IndexedModel, value: Value) -> LayerRequirement | None:
    """Return the requirement of the first layer that consumes `value`, directly or through elementwise nodes."""
    values = [value]
    for _ in range(_MAX_SEARCH_DEPTH):
        uses = [(node, slot) for source in values for node, slot in source.uses if node.scope.owner is None]
        for node, slot in uses:
            if slot == 0 and (requirement := _get_layer_requirement(model, node)):
                return requirement
        values = [node.output for node, _ in uses if node.op in ELEMENTWISE_OPS][:_MAX_SEARCH_DEPTH]
    return None


def _get_layer_requirement(model: IndexedModel, node: Node) -> LayerRequirement | None:
    operand = node.get_optional_input(WEIGHT) if node.op in (*LAYER_OPS, BATCH_NORM) else None
    weight = model.constants(operand) if operand else None
    if weight is None:
        return None
    if node.op == BATCH_NORM:
        return LayerRequirement(2, 1, weight.rows, weight.dtype)
    layout = get_layer_layout(node, weight.shape)
    if layout is None:
        return None
    return LayerRequirement(
        len(weight.shape), layout.get_channel_axis("input"), layout.count_channels("input"), weight.dtype
    )


class ShapeSelector:
    """Proposes shapes for a model's inputs. An input whose rank cannot be inferred gets none."""

    def __init__(self, model: IndexedModel, infos: InputInfos) -> None:
        self._infos = infos
        self._dims: dict[str, list[int | DynamicDim]] = {}
        self._channel_sizes: DimSizes = {}  # declared dynamic, but fixed by a layer's weights
        self._batch_dims: set[DynamicDim] = set()
        for name, info in infos.items():
            dims = get_declared_dims(info)
            is_static = dims is not None and not _filter_dynamic(dims)
            self._add_input(name, dims, None if is_static else infer_layer_requirement(model, model.values[name]))
        dynamic_dims = dict.fromkeys(_filter_dynamic(itertools.chain(*self._dims.values())))
        self._free_dims = [dim for dim in dynamic_dims if dim not in self._channel_sizes]

    @property
    def is_only_batch_dynamic(self) -> bool:
        return self._batch_dims.issuperset(self._free_dims)

    def resolve_overrides(self, overrides: ShapeOverrides) -> tuple[InputShapes, DimSizes]:
        """Separate the entries of one `--shape` run into input shapes and sizes of named dims."""
        shapes: InputShapes = {}
        sizes: DimSizes = {}
        dim_names = [dim for dim in (*self._free_dims, *self._channel_sizes) if isinstance(dim, str)]
        for key, shape in overrides.items():
            name = resolve_input_name(key, self._infos)
            if name in self._infos:
                validate_shape(self._infos[name], shape)
                shapes[name] = shape
            elif name in dim_names and len(shape) == 1:
                sizes[name] = shape[0]
            else:
                raise UsageError(
                    f"--shape names '{name}', but the model's inputs are {list(self._infos)} "
                    f"and its dynamic sizes, which take one integer each, are {dim_names}"
                )
        return shapes, sizes

    def propose_shapes(self, shapes: InputShapes, sizes: DimSizes) -> Iterator[InputShapes]:
        """Yield completions of `shapes` and `sizes`, starting with the one that is most likely to run."""
        fixed_sizes = self._extract_sizes(shapes) | sizes

        def complete(free_sizes: DimSizes) -> InputShapes:
            return self._build_shapes(free_sizes | fixed_sizes) | shapes

        first = complete(self._assign_sizes(_DEFAULT_BATCH_SIZE, _DEFAULT_SIZE))
        if _count_elements(first) > _MAX_BATCHED_ELEMENTS:
            first = complete(self._assign_sizes(1, _DEFAULT_SIZE))
        fallbacks = map(complete, self._iterate_fallback_sizes())
        small_fallbacks = (fallback for fallback in fallbacks if _count_elements(fallback) <= _MAX_FALLBACK_ELEMENTS)
        return _deduplicate(itertools.chain([first], small_fallbacks))

    def propose_second_shapes(self, first: InputShapes) -> Iterator[InputShapes]:
        """Yield shapes other than `first`, starting with another batch size and odd, unequal other sizes."""
        first_sizes = self._extract_sizes(first)
        batch = {dim: 2 if first_sizes.get(dim) == 1 else 1 for dim in self._batch_dims.intersection(self._free_dims)}
        other_dims = [dim for dim in self._free_dims if dim not in self._batch_dims]
        resizes = [dict(zip(other_dims, _extend_sizes(sizes), strict=False)) for sizes in _SECOND_SIZES]
        resizes.append(dict.fromkeys(other_dims, _SECOND_SIZES[0][0]))  # for a model that needs equal sizes
        changes = [*(batch | resize for resize in resizes), batch, *resizes]
        proposals = _deduplicate(self._build_shapes(first_sizes | change) for change in changes)
        return (shapes for shapes in proposals if shapes != first)

    def _add_input(self, name: str, declared_dims: Dims | None, requirement: LayerRequirement | None) -> None:
        if declared_dims is None:
            if requirement is None:
                return
            declared_dims = ["?"] * requirement.min_rank
        dims = self._dims[name] = [(name, axis) if dim == "?" else dim for axis, dim in enumerate(declared_dims)]
        self._batch_dims.update(_filter_dynamic(dims[:1]))
        if requirement and len(dims) >= requirement.min_rank:
            for dim in _filter_dynamic([dims[requirement.channel_axis]]):
                self._channel_sizes.setdefault(dim, requirement.channel_count)

    def _iterate_fallback_sizes(self) -> Iterator[DimSizes]:
        default_sizes = self._assign_sizes(1, _DEFAULT_SIZE)
        yield default_sizes
        yield from (self._assign_sizes(1, size) for size in _FALLBACK_SIZES)
        for dim in self._free_dims[:_MAX_VARIED_DIMS]:
            yield default_sizes | {dim: 2 * _DEFAULT_SIZE}  # a sum of two dims, such as past and new tokens in a mask
            yield default_sizes | {dim: 3}  # color channels

    def _assign_sizes(self, batch_size: int, other_size: int) -> DimSizes:
        return {dim: batch_size if dim in self._batch_dims else other_size for dim in self._free_dims}

    def _extract_sizes(self, shapes: InputShapes) -> DimSizes:
        pairs = (pair for name, shape in shapes.items() for pair in zip(self._dims.get(name, ()), shape, strict=False))
        return {dim: size for dim, size in pairs if not isinstance(dim, int)}

    def _build_shapes(self, free_sizes: DimSizes) -> InputShapes:
        sizes = self._channel_sizes | free_sizes
        return {name: tuple(d if isinstance(d, int) else sizes[d] for d in dims) for name, dims in self._dims.items()}


def _extend_sizes(sizes: Sequence[int]) -> Iterator[int]:
    """Yield `sizes` and then larger ones, which have the same remainders under the usual strides."""
    return (size + offset for offset in itertools.count(0, _MAX_STRIDE) for size in sizes)


def _filter_dynamic(dims: Iterable[int | DynamicDim]) -> list[DynamicDim]:
    return [dim for dim in dims if not isinstance(dim, int)]


def _count_elements(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes.values()))


def _deduplicate(proposals: Iterable[InputShapes]) -> Iterator[InputShapes]:
    seen = []
    for shapes in proposals:
        if shapes not in seen:
            seen.append(shapes)
            yield shapes
