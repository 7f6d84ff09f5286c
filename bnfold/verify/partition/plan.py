"""The sites at which two models must agree, in topological order.

The plan is an induction from the inputs to the outputs. If two nonlinear nodes apply the same operation and their
operands correspond, so do their outputs. So each operand is a site, and each output a new cut point.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from bnfold.ir.graph import Node, Value
from bnfold.verify.partition import op_properties
from bnfold.verify.partition.matching import Matching, ValuePair
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.op_properties import Equivariance
from bnfold.verify.partition.regions import CutPointSet, Region
from bnfold.verify.partition.structural_equality import VERSION, AttributeDifference, StructuralComparator

# These attributes select elements or dtypes. Other values may be equivalent, and if not, any generic input shows it.
_LAYOUT_ATTRIBUTES = frozenset(
    "auto_pad axes axis ceil_mode dilations keepdims kernel_shape noop_with_empty_axes num_outputs output_dtype pads "
    "stash_type strides to".split()
)


class Site(NamedTuple):
    """A region whose two outputs must be equal, up to a relation that `equivariance` permits."""

    region: Region
    is_identical: bool
    equivariance: Equivariance = Equivariance.NONE
    consumer: Node | None = None  # the original's nonlinear node that reads it


class Step(NamedTuple):
    """If all `sites` pass and there are no `conflicts`, the `cut_points` correspond."""

    sites: list[Site]
    cut_points: list[ValuePair]
    nodes: tuple[Node, Node] | None = None  # the matched nonlinear nodes
    conflicts: tuple[AttributeDifference, ...] = ()
    is_optional: bool = False  # if it fails, later regions extend through it


class CheckPlan:
    """The steps for one matching. Float attributes that are within `attribute_tolerance` count as equal."""

    def __init__(
        self, original: IndexedModel, candidate: IndexedModel, matching: Matching, attribute_tolerance: float = 0
    ) -> None:
        self.original, self.candidate, self.matching = original, candidate, matching
        self._attribute_tolerance = attribute_tolerance
        self.comparator = StructuralComparator(original, candidate)
        self.inputs = _pair_values(original.inputs, candidate.inputs)
        for node, match in matching.nonlinear_nodes.items():
            self.inputs += _pair_values(original.get_body_inputs(match) or (), candidate.get_body_inputs(node) or ())
        self.steps: list[Step] = []
        self._cut_points = CutPointSet(self.inputs)
        for node in candidate.nodes:
            if node in matching.nonlinear_nodes:
                self._add_matched_nodes(matching.nonlinear_nodes[node], node)
            for value in node.outputs:
                if value in matching.optional_cut_points:
                    self._add_optional_cut_point(ValuePair(matching.optional_cut_points[value], value))
        for pair in _pair_values(original.outputs, candidate.outputs):
            self._add_step(Step([self._create_site(pair)], []))

    def create_site(self, pair: ValuePair, cut_points: CutPointSet) -> Site:
        return Site(cut_points.find_region(pair), self.comparator.is_identical(pair, cut_points.are_equal))

    def _create_site(
        self, pair: ValuePair, equivariance: Equivariance = Equivariance.NONE, consumer: Node | None = None
    ) -> Site:
        return self.create_site(pair, self._cut_points)._replace(equivariance=equivariance, consumer=consumer)

    def _add_step(self, step: Step) -> None:
        self.steps.append(step)
        self._cut_points.add(step.cut_points)

    def _add_optional_cut_point(self, pair: ValuePair) -> None:
        if self._cut_points.are_equal(pair) is None:
            self._add_step(Step([self._create_site(pair, Equivariance.AFFINE)], [pair], is_optional=True))

    def _add_matched_nodes(self, original: Node, candidate: Node) -> None:
        first, second = self.original.get_operands(original), self.candidate.get_operands(candidate)
        if candidate.op in op_properties.COMMUTATIVE_OPS and self._are_swapped(first, second):
            second.reverse()
        operands, outputs = _pair_values(first, second), _pair_values(original.outputs, candidate.outputs)
        is_hoisted = self.original.get_body_inputs(original) is not None
        has_same_slots = all((a is None) == (b is None) for a, b in itertools.zip_longest(first, second))
        has_same_slots &= is_hoisted == (self.candidate.get_body_inputs(candidate) is not None)
        differences = self.comparator.compare_attributes(original, candidate, bodies=not is_hoisted)
        differences = [entry for entry in differences if not self._are_close(entry.original, entry.candidate)]
        has_same_version = all(entry.name != VERSION for entry in differences)
        conflicts = tuple(
            entry for entry in differences if (has_same_version or "." in original.op) and _is_conflict(entry)
        )
        # Like an attribute, the axes input of a reduction has equivalent forms.
        axes = operands[1:] if original.op.startswith("Reduce") else []
        has_same_axes = all(self.comparator.is_identical(pair, self._cut_points.are_equal) for pair in axes)
        if conflicts or (has_same_slots and has_same_axes and not differences):
            sites = [
                self._create_site(pair, self._get_equivariance(original, candidate), original) for pair in operands[:1]
            ]
            sites += [self._create_site(pair, consumer=original) for pair in dict.fromkeys(operands[1:])]
            self._add_step(Step(sites, outputs, (original, candidate), conflicts))
            return
        # The two nodes may still be equivalent. They form a region of their own, which is sampled.
        for pair in operands:
            if pair.original in self.original.data_dependent and pair.candidate in self.candidate.data_dependent:
                self._add_optional_cut_point(pair)
            elif has_same_version and has_same_axes:
                self._add_step(Step([self._create_site(pair, consumer=original)], [], (original, candidate)))
        for pair in outputs:
            self._add_optional_cut_point(pair)

    def _get_equivariance(self, original: Node, candidate: Node) -> Equivariance:
        equivariance = op_properties.get_equivariance(original, self.original.data_dependent)
        is_shared = equivariance is op_properties.get_equivariance(candidate, self.candidate.data_dependent)
        return equivariance if is_shared and not self.original.is_random(original) else Equivariance.NONE

    def _are_swapped(self, first: list[Value | None], second: list[Value | None]) -> bool:
        """Whether reversing the candidate's operands aligns more of them by source node or by name."""
        get_source = self.matching.sources.get
        straight, crossed = (
            sum(2 * (get_source(a) == get_source(b)) + (a.name == b.name) for a, b in _pair_values(first, order))
            for order in (second, second[::-1])
        )
        return crossed > straight

    def _are_close(self, first: Any, second: Any) -> bool:
        are_floats = isinstance(first, float) and isinstance(second, float)
        return are_floats and math.isclose(first, second, rel_tol=self._attribute_tolerance)


def _is_conflict(difference: AttributeDifference) -> bool:
    """Whether a difference makes the nodes different, whether or not any probe would show it."""
    has_both_values = difference.original is not None and difference.candidate is not None
    is_graph = hasattr(difference.original, "g") and difference.original.HasField("g")
    return has_both_values and not is_graph and difference.name not in {*_LAYOUT_ATTRIBUTES, VERSION}


def _pair_values(first: Iterable[Value | None], second: Iterable[Value | None]) -> list[ValuePair]:
    return [ValuePair(a, b) for a, b in zip(first, second, strict=False) if a and b]
