"""Guess which nodes and tensors of two models correspond.

A matching is a hypothesis, all of which is then tested. A wrong one can fail two equivalent models, which is why there
are several. It cannot pass two that differ.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from bnfold.ir.graph import BATCH_NORM, Node, Value
from bnfold.ir.layers import LAYER_OPS
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.op_properties import ELEMENTWISE_OPS, FLOAT_DTYPES, SEQUENCE_OPS

_CROPPABLE_OPS = ELEMENTWISE_OPS | {*LAYER_OPS, BATCH_NORM, "AveragePool", "Transpose"}


class ValuePair(NamedTuple):
    original: Value
    candidate: Value


class Matching(NamedTuple):
    """Each map goes from the candidate to the original."""

    nonlinear_nodes: dict[Node, Node]
    optional_cut_points: dict[Value, Value]
    sources: dict[Value, int]  # for a value of either model, the index of the last matched node that it depends on
    ambiguous_nodes: set[Node]  # of the original: matched by order alone, among nodes that are structurally alike


def merge_duplicates(original: IndexedModel, candidate: IndexedModel) -> None:
    """If one model has more of some nonlinear operator, a tool may have eliminated or duplicated nodes."""
    if Counter(node.op for node in original.nonlinear_nodes) != Counter(node.op for node in candidate.nonlinear_nodes):
        original.merge_duplicate_nodes()
        candidate.merge_duplicate_nodes()


def iter_matchings(original: IndexedModel, candidate: IndexedModel) -> Iterator[Matching]:
    """Yield distinct matchings, the most likely first. Names can mislead, and so can the order of parallel branches."""
    previous = []
    strategies = (True, True, _sort_by_depth), (True, False, _sort_by_depth), (False, False, _sort_by_depth)
    for by_name, by_context, sort in *strategies, (False, False, _sort_by_file_order):
        matcher = _Matcher(original, candidate, by_name)
        nodes = matcher.match_nodes(sort, by_context)
        if nodes not in previous:
            previous.append(nodes)
            yield matcher.complete(nodes)


class _Matcher:
    def __init__(self, original: IndexedModel, candidate: IndexedModel, by_name: bool) -> None:
        self._original, self._candidate, self._by_name = original, candidate, by_name
        self._models = original, candidate
        self._ambiguous_nodes: set[Node] = set()

    def match_nodes(self, sort: Callable[[IndexedModel], list[Node]], by_context: bool) -> dict[Node, Node]:
        """Match the nonlinear nodes of each kind by name, then by order, then by the matched node that they follow."""
        sides = sort(self._original), sort(self._candidate)
        kinds = {node: _get_kind(model, node, by_context) for model in self._models for node in model.nonlinear_nodes}
        matches: dict[Node, Node] = {}
        if self._by_name:
            _extend_matches(matches, *sides, lambda node: (kinds[node], node.get_outputs()[0].name))
            _extend_matches(matches, *sides, lambda node: (kinds[node], node.proto.name or node))
        if len(matches) < min(map(len, sides)):
            depths = _compute_depths(self._original)
            unnamed = self._original.nonlinear_nodes - set(matches.values())
            counts = Counter((kinds[node], depths[node]) for node in unnamed)
            self._ambiguous_nodes = {node for node in unnamed if counts[kinds[node], depths[node]] > 1}
            _extend_matches(matches, *sides, kinds.__getitem__)
            sources = self._find_sources(matches)
            _extend_matches(matches, *sides, lambda node: (kinds[node], sources[node.get_outputs()[0]]))
        return matches

    def complete(self, nodes: dict[Node, Node]) -> Matching:
        """Add the optional cut points, which keep regions small: at fan-outs, layout changes and unmatched nodes."""
        matched, sources = {*nodes, *nodes.values()}, self._find_sources(nodes)
        has_unmatched = not all(model.nonlinear_nodes <= matched for model in self._models)
        fan_outs = _find_fan_outs(self._original, matched), _find_fan_outs(self._candidate, matched)
        matches: dict[Value, Value] = {}
        if self._by_name:
            _extend_matches(matches, *fan_outs, lambda value: value.name)
            boundaries = (_find_boundaries(model, matched) for model in self._models)
            for name in {value.name for values in boundaries for value in values}:
                first, second = (model.values.get(name) for model in self._models)
                if (
                    first
                    and second
                    and _can_cut(self._original, first, matched)
                    and _can_cut(self._candidate, second, matched)
                ):
                    matches[second] = first
        _extend_matches(matches, *fan_outs, sources.get)
        for find in (_find_exits, _find_direct_entries, _find_entries) if has_unmatched else ():
            _extend_matches(matches, find(self._original, matched), find(self._candidate, matched), sources.get)
        matches = {
            _skip_side_cast(self._candidate, second, matched): _skip_side_cast(self._original, first, matched)
            for second, first in matches.items()
        }
        return Matching(nodes, matches, sources, self._ambiguous_nodes)

    def _find_sources(self, matches: dict[Node, Node]) -> dict[Value, int]:
        ordered = [node for node in self._candidate.nodes if node in matches]
        indices = {node: index for index, match in enumerate(ordered) for node in (match, matches[match])}
        sources = {value: -1 - index for model in self._models for index, value in enumerate(model.inputs)}
        for model in self._models:
            for node in filter(model.is_data_dependent, model.nodes):
                inherited = max([sources[value] for value in node.get_dependencies() if value in sources], default=-1)
                sources.update(dict.fromkeys(node.get_outputs(), indices.get(node, inherited)))
        return sources


def _extend_matches[T: (Node, Value)](
    matches: dict[T, T], originals: Iterable[T], candidates: Iterable[T], key: Callable[[T], Hashable]
) -> None:
    """Match, in order, the unmatched items of each `key` of which both sides have equally many."""
    matched = {*matches, *matches.values()}
    groups: defaultdict[Hashable, tuple[list[T], list[T]]] = defaultdict(lambda: ([], []))
    for side, items in enumerate([originals, candidates]):
        for item in items:
            if item not in matched:
                groups[key(item)][side].append(item)
    for in_original, in_candidate in groups.values():
        if len(in_original) == len(in_candidate):
            matches.update(zip(in_candidate, in_original, strict=True))


def _get_kind(model: IndexedModel, node: Node, by_context: bool) -> Hashable:
    """With `by_context`, the Mul of x * Sigmoid(x) is not of the same kind as that of x * HardSigmoid(x)."""
    producers = [value.producer for value in node.get_dependencies()] if by_context and node.op == "Mul" else []
    gates = {gate.op for gate in producers if gate and gate in model.nonlinear_nodes and gate.inputs[0] in node.inputs}
    return node.op, frozenset(gates), tuple(body.name for body in model.get_enclosing_bodies(node))


def _compute_depths(model: IndexedModel) -> dict[Node | None, int]:
    """Return for each node the largest number of nonlinear nodes on a path to its outputs."""
    depths: dict[Node | None, int] = {}
    for node in model.nodes:
        depth = max([depths.get(value.producer, 0) for value in node.get_dependencies()], default=0)
        depths[node] = depth + (node in model.nonlinear_nodes)
    return depths


def _sort_by_depth(model: IndexedModel) -> list[Node]:
    return sorted(filter(model.nonlinear_nodes.__contains__, model.nodes), key=_compute_depths(model).__getitem__)


def _sort_by_file_order(model: IndexedModel) -> list[Node]:
    return sorted(model.nonlinear_nodes, key=lambda node: node.order)


def _can_cut(model: IndexedModel, value: Value, matched: set[Node]) -> bool:
    producer = value.producer
    return value in model.data_dependent and bool(
        producer and producer not in matched and producer.op not in SEQUENCE_OPS
    )


def _skip_side_cast(model: IndexedModel, value: Value, matched: set[Node]) -> Value:
    """Return the input of the float Cast that produces `value` if other nodes use it too: they would bypass the cut."""
    if value.producer and value.producer.op == "Cast":
        (source,) = value.producer.get_dependencies()
        is_float = all(model.get_dtype(other) in FLOAT_DTYPES for other in (source, value))
        if is_float and len(source.uses) > 1 and _can_cut(model, source, matched):
            return source
    return value


def _find_fan_outs(model: IndexedModel, matched: set[Node]) -> list[Value]:
    """Return the values that flow into more than one site. Paths that diverge and meet again are no fan-out."""
    sites = [*model.outputs, *(value for node in model.nonlinear_nodes & matched for value in model.get_operands(node))]
    destinations = defaultdict(set, {site: {site} for site in sites})  # the sites and fan-outs that a value reaches
    fan_outs = []
    for node in itertools.filterfalse(matched.__contains__, reversed(model.nodes)):
        reached = set()
        for value in node.get_outputs():
            if len(destinations[value]) > 1:
                fan_outs.append(value)
                destinations[value] = {value}
            reached |= destinations[value]
        for value in model.data_dependent.intersection(node.get_dependencies()):
            destinations[value] |= reached
    return [value for value in reversed(fan_outs) if _can_cut(model, value, matched)]


def _find_boundaries(model: IndexedModel, matched: set[Node]) -> Iterator[Value]:
    """Yield the outputs of unmatched nonlinear nodes, and the values between croppable and other affine nodes."""
    for node in filter(model.is_data_dependent, model.nodes):
        if node not in model.nonlinear_nodes:
            is_croppable = node.op in _CROPPABLE_OPS
            producers = ((value, value.producer) for value in node.get_dependencies())
            yield from (value for value, other in producers if other and (other.op in _CROPPABLE_OPS) != is_croppable)
        elif node not in matched:
            yield from node.get_outputs()


def _find_exits(model: IndexedModel, matched: set[Node]) -> list[Value]:
    """Return the outputs of unmatched nonlinear nodes that flow into a layer, where any form of an activation ends."""
    layer_inputs: set[Value] = set()
    for node in reversed(model.nodes):
        is_layer = node.op.endswith(LAYER_OPS)  # including fused ones
        if is_layer or (node not in model.nonlinear_nodes and not layer_inputs.isdisjoint(node.get_outputs())):
            layer_inputs.update(node.get_dependencies())
    unmatched = (node for node in _sort_by_depth(model) if node not in matched)
    return [value for node in unmatched for value in node.get_outputs() if value in layer_inputs]


def _find_direct_entries(model: IndexedModel, matched: set[Node]) -> list[Value]:
    """Return the inputs of unmatched nonlinear nodes that an affine node produces, once for each use."""
    inputs = (value for node in _sort_by_depth(model) if node not in matched for value in node.get_dependencies())
    return [value for value in inputs if _can_cut(model, value, model.nonlinear_nodes)]


def _find_entries(model: IndexedModel, matched: set[Node]) -> list[Value]:
    """Return the direct entries, each traced back through the scalar arithmetic that may belong to an activation."""
    entries: dict[Value, None] = {}
    for value in _find_direct_entries(model, matched):
        while (
            (node := value.producer) and node.op in ("Add", "Div", "Mul", "Sub") and node not in model.nonlinear_nodes
        ):
            operands = [other for other in node.get_dependencies() if model.get_type(other).shape not in ((), (1,))]
            if len(operands) != 1:
                break
            (value,) = operands
        entries[value] = None
    return [value for value in entries if _can_cut(model, value, model.nonlinear_nodes)]
