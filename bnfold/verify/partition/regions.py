"""The regions between cut points."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from bnfold.ir.graph import Node, Value
from bnfold.verify.partition.matching import ValuePair

_MAX_REMOVED_CUT_POINTS = 16


class Region(NamedTuple):
    """The nodes of each model that compute `output` from the cut points `inputs`, in topological order."""

    output: ValuePair
    inputs: tuple[ValuePair, ...]
    original: list[Node]
    candidate: list[Node]
    one_sided_inputs: list[ValuePair]  # read by only one of the models

    @property
    def sides(self) -> tuple[list[Node], list[Node]]:
        return self.original, self.candidate


class CutPointSet:
    """The pairs of values that are known to correspond, in insertion order."""

    def __init__(self, initial: Iterable[ValuePair]) -> None:
        self._pairs: dict[Value, ValuePair] = {}
        self._indices: dict[ValuePair, int] = {}
        self.add(initial)
        self._initial = set(self._indices)

    def add(self, pairs: Iterable[ValuePair]) -> None:
        for pair in pairs:
            self._pairs[pair.original] = self._pairs[pair.candidate] = pair
            self._indices[pair] = len(self._indices)

    def are_equal(self, pair: ValuePair) -> bool | None:
        """Whether the two values form one cut point. None if neither belongs to any."""
        if pair.original in self._pairs or pair.candidate in self._pairs:
            return pair in self._indices
        return None

    def find_region(self, output: ValuePair, ignored: Container[ValuePair] = ()) -> Region:
        """Return the region of `output`, which extends through the `ignored` cut points."""
        original, original_inputs = self._walk(output.original, ignored)
        candidate, candidate_inputs = self._walk(output.candidate, ignored)
        inputs = sorted(original_inputs | candidate_inputs, key=self._indices.__getitem__)
        one_sided = [pair for pair in inputs if (pair in original_inputs) != (pair in candidate_inputs)]
        return Region(output, tuple(inputs), original, candidate, one_sided)

    def find_two_sided_region(self, output: ValuePair) -> Region:
        """Return the region of `output`, extended until both models read the same cut points."""
        ignored: set[ValuePair] = set()
        region = self.find_region(output)
        for _ in range(_MAX_REMOVED_CUT_POINTS):
            removable = [pair for pair in region.one_sided_inputs if pair not in self._initial]
            if not removable:
                break
            ignored.add(removable[-1])
            region = self.find_region(output, ignored)
        return region

    def _walk(self, output: Value, ignored: Container[ValuePair]) -> tuple[list[Node], set[ValuePair]]:
        nodes: set[Node] = set()
        inputs: set[ValuePair] = set()
        stack = [output]
        while stack:
            value = stack.pop()
            pair, node = self._pairs.get(value), value.producer
            if pair and pair not in ignored:
                inputs.add(pair)
            elif node and node not in nodes:
                nodes.add(node)
                stack += node.get_dependencies()
        return sorted(nodes, key=lambda node: node.order), inputs
