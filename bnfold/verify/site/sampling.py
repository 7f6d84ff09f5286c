"""The probes of a region with unmatched nonlinear nodes. They test it, and cannot prove it."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from bnfold.ir.graph import Node, Value
from bnfold.ir.tensors import Array
from bnfold.verify import metrics
from bnfold.verify.partition import op_properties
from bnfold.verify.partition.matching import ValuePair
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.regions import Region
from bnfold.verify.site.probes import draw_noise, fill, list_data_inputs, map_arrays
from bnfold.verify.site.runner import Probe, ProbeKind, ProbeResults, RegionRunError, RegionRunner, SiteContext
from bnfold.verify.tolerances import MAX_SAMPLED_NODES

_AMPLITUDES = tuple(2.0**exponent for exponent in (-24, -16, -12, -8, -4, 2, 4, 8, 12, 16, 24, 32))
_MAX_SIZE_AMPLITUDE = 2.0**8  # if a tensor's size is computed from the values
_INTEGER_BIT_COUNTS = 1, 3, 6, 10, 16, 24, 31, 40, 62
_TYPICAL_VALUE_COUNT, _MAX_TYPICAL_DRAWS = 4096, 16
_MAX_CONSTANT_SIZE, _MAX_CONSTANTS = 8, 32
_MAX_SEPARATE_INPUTS = 4
_INFINITE = 1e30


def explain_sampling_limit(context: SiteContext, region: Region) -> str:
    """Return why no amount of sampling can pass `region`, or "" if sampling applies."""
    sides = [(model, model.nonlinear_nodes.intersection(nodes)) for model, nodes in context.get_sides(region)]
    for model, nodes in sides:
        if len(nodes) > MAX_SAMPLED_NODES:
            return f"{len(nodes)} nonlinear nodes before it have no counterpart in the other model"
        for node in nodes:
            has_paths = node.bodies and (node.op != "If" or node.get_input(0) in model.data_dependent)
            if has_paths or node.op.startswith("ai.onnx.ml."):  # trees and lookup tables
                return f"{node} has no counterpart in the other model, and no sample takes every path through it"
    inputs = {value for pair in region.inputs for value in pair}
    first, second = (dict(_iter_tables(model, nodes, inputs)) for model, nodes in sides)
    if unmatched := [node for key, node in (first | second).items() if (key in first) != (key in second)]:
        return f"a constant input of {unmatched[0]} has no equal in the other model, and no probe reaches all of it"
    return ""


def _iter_tables(model: IndexedModel, nodes: Iterable[Node], inputs: set[Value]) -> Iterator[tuple[object, Node]]:
    """Yield a key for each constant that probes may miss: a table, or a threshold for a computed value."""
    for node in nodes:
        is_lookup = node.op in op_properties.LOOKUP_OPS
        if is_lookup or (op_properties.is_discontinuous(node) and node.op != "QuantizeLinear"):
            operands = model.data_dependent.intersection(node.get_dependencies())
            is_indirect = node.op in op_properties.COMPARISON_OPS and not all(
                _is_copy(value, inputs) for value in operands
            )
            for value in node.get_dependencies()[: 1 if is_lookup else None]:
                tensor = None if value.is_dynamic else model.get_constant(value)
                if tensor and (is_lookup or is_indirect or tensor.size > _MAX_CONSTANT_SIZE):
                    yield hash(tuple(map(bytes, tensor.iter_chunks()))), node
                elif is_lookup and not (tensor or value.is_dynamic or value in model.data_dependent):
                    yield str(value.initializer.string_data) if value.initializer else value, node


def _is_copy(value: Value, inputs: set[Value]) -> bool:
    while value not in inputs and value.producer and value.producer.op in op_properties.DATA_MOVEMENT_OPS:
        value = value.producer.get_input(0)
    return value in inputs


def computes_sizes(context: SiteContext, region: Region) -> bool:
    """Whether the value of some input of `region` is used as a size, so that arbitrary values are invalid."""
    return any(
        value in model.data_dependent
        for model, nodes in context.get_sides(region)
        for node in nodes
        if node.op in op_properties.SIZE_INPUT_SLOTS and node.op not in ("NonMaxSuppression", "NonZero", "Unique")
        for value in node.inputs[op_properties.SIZE_INPUT_SLOTS[node.op] :]
    )


def is_size_like(example: Any) -> bool:
    return isinstance(example, np.ndarray) and example.size <= _MAX_CONSTANT_SIZE


class RegionSampler:
    """Wide integers in `examples` are the original's own values, since they may have to be valid indices."""

    def __init__(self, runner: RegionRunner, examples: Probe, max_value: float) -> None:
        self._runner, self._examples, self._rng = runner, examples, runner.context.rng
        self._computes_sizes = computes_sizes(runner.context, runner.region)
        self._max_value = max_value  # of the narrowest dtype
        self._max_amplitude = min(2 * max_value, _MAX_SIZE_AMPLITUDE if self._computes_sizes else math.inf)
        self._sizes = {pair for pair in examples if self._computes_sizes and is_size_like(examples[pair])}
        self._inputs = [pair for pair in list_data_inputs(runner) if pair not in self._sizes]

    def run(self, get_draw_count: Callable[[ProbeResults], int], is_thorough: bool) -> list[ProbeResults]:
        """Return the results on typical inputs, and if `is_thorough` on all amplitudes and special values."""
        first = self.draw()
        results = self._runner.run(ProbeKind.TYPICAL, [first])
        draws = range(get_draw_count(results[0]) if results else 1)
        size = results[0].expected.size if results else 1
        typical_count = max(len(draws), min(_MAX_TYPICAL_DRAWS, _TYPICAL_VALUE_COUNT // size))
        if typical_count > 1:
            results = self._run(ProbeKind.TYPICAL, [first, *(self.draw() for _ in range(1, typical_count))])
        if not is_thorough:
            return results
        sides = self._runner.context.get_sides(self._runner.region)
        has_jump = any(op_properties.is_discontinuous(node) for _, nodes in sides for node in nodes)
        special_kind = ProbeKind.SPECIAL if has_jump else ProbeKind.EXTREME
        if any(metrics.is_float(self._examples[pair]) for pair in self._inputs):
            amplitudes = [amplitude for amplitude in _AMPLITUDES if amplitude <= self._max_amplitude]
            for amplitude in amplitudes:
                kind = ProbeKind.EXTREME if amplitude > 1 else ProbeKind.SPECIAL
                results += self._run(kind, [self.draw(amplitude) for _ in draws], amplitude)
            for sign in 1, -1:  # which no mean averages out
                results += self._run(ProbeKind.EXTREME, [self.draw(amplitude, sign) for _ in draws], amplitude)
        for probes in self._iter_special_probes(has_jump):
            results += self._run(special_kind, probes)
        return results

    def draw(self, amplitude: float = 1, sign: int = 0) -> dict[ValuePair, Any]:
        def draw_array(array: Array) -> Array:
            if array.dtype.kind == "f":
                noise = self._rng.standard_normal(array.shape, np.promote_types(array.dtype, np.float32))
                noise = np.copysign(noise, sign) if sign else noise
                return np.asarray(np.clip(noise * (2 * amplitude), -self._max_value, self._max_value), array.dtype)
            return draw_noise(self._rng, array) if array.itemsize <= 2 else np.array(array)

        probe = {
            pair: map_arrays(np.array, example) for pair, example in self._examples.items() if pair not in self._inputs
        }
        return probe | {pair: _restrict(pair, map_arrays(draw_array, self._examples[pair])) for pair in self._inputs}

    def _run(self, kind: ProbeKind, probes: list[Probe], amplitude: float = 1) -> list[ProbeResults]:
        """Probes that the original rejects are outside its domain."""
        try:
            return self._runner.run(kind, probes, amplitude)
        except RegionRunError as error:
            if not error.is_original:
                raise
        valid_probes = []
        for probe in probes if len(probes) > 1 else ():
            with contextlib.suppress(RegionRunError):
                self._runner.run_side(True, self._runner.create_feeds(probe)[0])
                valid_probes.append(probe)
        return self._runner.run(kind, valid_probes, amplitude)

    def _iter_special_probes(self, has_jump: bool) -> Iterator[list[Probe]]:
        """Yield zeros, ones, ties, wide integers, and each constant of the region with its neighbors."""
        inputs = [
            pair for pair in self._inputs if metrics.get_dtype(self._examples[pair]) not in {None, np.dtype(object)}
        ]
        groups = [inputs] + [[pair] for pair in inputs] * (1 < len(inputs) <= _MAX_SEPARATE_INPUTS)
        has_integers = not all(metrics.is_float(self._examples[pair]) for pair in inputs)
        constants = [
            value for value in self._list_constants() if has_jump or has_integers or abs(value) > _AMPLITUDES[-3]
        ]
        for group in groups:
            for value in 0, 1:
                yield [self.draw() | {pair: fill(self._examples[pair], value) for pair in group}]
            yield [self._replace(group, lambda array: self._rng.integers(-2, 3, array.shape)) for _ in range(4)]
            for constant in constants:
                yield [self._replace(group, lambda array: _cycle_neighbors(array, constant, i)) for i in range(5)]  # noqa: B023
            if constants:  # for conditions on several inputs, and for intervals between two constants
                values = np.unique(constants)
                values = np.concatenate([values, (values[1:] + values[:-1]) / 2])
                yield [self._replace(group, lambda a: self._rng.choice(values, a.shape)) for _ in range(16)]  # noqa: B023
            integers = [pair for pair in group if not metrics.is_float(self._examples[pair])]
            for limit in (
                1 << bits for bits in _INTEGER_BIT_COUNTS if integers and 1 << bits <= self._max_amplitude**2
            ):
                ranges = [(0, limit)] * 3 + [(-limit, limit)]
                yield [self._replace(integers, lambda a: self._rng.integers(*ends, a.shape)) for ends in ranges]  # noqa: B023
        for pair in self._sizes:
            for step in -1, 1, 2, 100:
                yield [self._replace([pair], lambda array: array + step)]  # noqa: B023

    def _replace(self, group: list[ValuePair], create: Callable[[Array], Any]) -> Probe:
        def convert(array: Array) -> Array:
            return np.asarray(create(array)).astype(array.dtype)

        return self.draw() | {pair: _restrict(pair, map_arrays(convert, self._examples[pair])) for pair in group}

    def _list_constants(self) -> list[float]:
        """Return the small constants and float attributes of the region, first those that only one side has."""
        first, second = (set(_iter_constants(*side)) for side in self._runner.context.get_sides(self._runner.region))
        constants = [*sorted(first ^ second), *sorted(first & second)]
        limit = self._max_amplitude if self._computes_sizes else _INFINITE
        nodes = [*self._runner.region.original, *self._runner.region.candidate]
        non_finite = [math.nan, math.inf] * any(map(_is_nan_test, nodes))
        return [constant for constant in constants if abs(constant) < limit][:_MAX_CONSTANTS] + non_finite


def _is_nan_test(node: Node) -> bool:
    return node.op in ("IsInf", "IsNaN") or (node.op == "Equal" and node.inputs[0] is node.inputs[1])


def _iter_constants(model: IndexedModel, nodes: list[Node]) -> Iterator[float]:
    for node in filter(model.is_data_dependent, nodes):
        yield from (value for value in node.attributes.values() if isinstance(value, float) and math.isfinite(value))
        is_arithmetic = node.op in op_properties.ELEMENTWISE_OPS or op_properties.is_discontinuous(node)
        for tensor in map(model.get_constant, node.inputs if is_arithmetic else ()):
            if tensor and tensor.size <= _MAX_CONSTANT_SIZE and tensor.dtype.kind != "b":
                yield from filter(math.isfinite, tensor.to_numpy().ravel().tolist())


def _cycle_neighbors(example: Array, constant: float, offset: int) -> Array:
    """Over five offsets, each element takes `constant`, its negation, and values just and clearly beside it."""
    if example.dtype.kind == "f":
        values = [constant * factor for factor in (1, -1, 1 + 2**-7, 1 - 2**-7, 2)]
    else:
        integer = int(constant) if abs(constant) < 2**62 else 0
        values = [integer, -integer, integer + 1, integer - 1, 2 * integer]
    return np.resize(np.roll(values, offset), example.shape)


def _restrict(pair: ValuePair, variable: Any) -> Any:
    """A tool may rely on a range, as when it drops a lower bound after a Relu."""
    producer = pair.original.producer
    while producer and (producer.op in op_properties.EXTREMUM_OPS or producer.op in op_properties.DATA_MOVEMENT_OPS):
        producer = producer.get_input(0).producer
    is_non_negative = producer is not None and producer.op in op_properties.NON_NEGATIVE_OPS
    return np.asarray(np.abs(variable)) if is_non_negative else variable
