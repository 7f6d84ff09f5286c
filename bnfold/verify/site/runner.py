"""Run both sides of one region on probes."""

import enum
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from bnfold.check_results import Comparison
from bnfold.ir.graph import Node, Value
from bnfold.ir.layers import LAYER_OPS
from bnfold.ir.tensors import Array
from bnfold.runtime.session_cache import SessionCache, SharedSubgraphRunner
from bnfold.runtime.subgraph_runner import Feed, NodeError, SubgraphRunner
from bnfold.verify import metrics
from bnfold.verify.partition.matching import ValuePair
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.regions import Region
from bnfold.verify.site.relations import Correspondence, Permutation, find_permutation
from bnfold.verify.tolerances import UserTolerances

type Probe = Mapping[ValuePair, Any]  # the free variable of each input of a region


class SiteContext(NamedTuple):
    """What all sites of one check share."""

    original: IndexedModel
    candidate: IndexedModel
    sessions: SessionCache
    rng: np.random.Generator
    user_tolerances: UserTolerances | None

    def get_sides(self, region: Region) -> tuple[tuple[IndexedModel, list[Node]], ...]:
        return (self.original, region.original), (self.candidate, region.candidate)

    def has_layer(self, region: Region) -> bool:
        return any(node.op.endswith(LAYER_OPS) for node in (*region.original, *region.candidate))

    def is_affine(self, region: Region) -> bool:
        return all(model.nonlinear_nodes.isdisjoint(nodes) for model, nodes in self.get_sides(region))


class ProbeKind(enum.Enum):
    CONSTANT = "constant term"  # an affine region at a base point
    LINEAR = "linear part"  # an affine region with one input far from the base point
    TYPICAL = "typical inputs"
    SPECIAL = "special values"
    EXTREME = "extreme inputs"  # the original may overflow, and rounding may explain any error


class ProbeResults(NamedTuple):
    """The results of probes of one kind, stacked along a new axis 0."""

    kind: ProbeKind
    feeds: list[Feed]  # of the original
    expected: Array
    actual: Array
    amplitude: float  # of the free variables
    base: ProbeResults | None = None  # for LINEAR


class RegionRunError(Exception):
    """One side of the region does not run."""

    def __init__(self, is_original: bool, error: NodeError) -> None:
        super().__init__(str(error))
        self.is_original = is_original


class TypeMismatchError(Exception):
    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison


class RegionRunner:
    def __init__(self, context: SiteContext, region: Region, inputs: Mapping[ValuePair, Correspondence]) -> None:
        self.context, self.region, self.inputs = context, region, inputs
        self.permutation: Permutation | None = None  # of the candidate's result
        self.mask_inputs: set[Value] = set()  # of the original; they are exactly 0 or 1, so they do not round
        self.last_results: tuple[Any, Any] = None, None
        self._runners: dict[Hashable, SubgraphRunner | SharedSubgraphRunner] = {}

    def run(self, kind: ProbeKind, probes: Iterable[Probe], amplitude: float = 1) -> list[ProbeResults]:
        """Return the results on `probes`, grouped by shape. Empty results show nothing and are dropped."""
        rows: dict[tuple[int, ...], list[tuple[Feed, Array, Array]]] = {}
        for probe in probes:
            feed, expected, actual = self._run_both(probe)
            if self.permutation and np.shape(actual) == self.permutation.candidate_shape:
                actual = self.permutation.invert(actual)
            if mismatch := metrics.find_type_mismatch(self.region.output.original.name, expected, actual):
                raise TypeMismatchError(mismatch)
            self.last_results = expected, actual
            expected, actual = metrics.to_array(expected), metrics.to_array(actual)
            if expected.size:
                rows.setdefault(expected.shape, []).append((feed, expected, actual))
        groups = (zip(*group, strict=True) for group in rows.values())
        return [ProbeResults(kind, list(feeds), _stack(a), _stack(b), amplitude) for feeds, a, b in groups]

    def detect_permutation(self, probe: Probe) -> None:
        self.permutation = find_permutation(*self._run_both(probe)[1:])

    def create_feeds(self, probe: Probe) -> tuple[Feed, Feed]:
        original, candidate = {}, {}
        for pair, variable in probe.items():
            original[pair.original], candidate[pair.candidate] = self.inputs[pair].create_inputs(variable)
        return original, candidate

    def run_side(self, is_original: bool, feed: Feed) -> Any:
        """Return the result of one model. Besides the region's inputs, `feed` may override constants."""
        values = list(feed)
        input_values, overrides = values[: len(self.inputs)], frozenset(values[len(self.inputs) :])
        key: Hashable = is_original, *[metrics.get_structure(feed[value]) for value in input_values]
        runner = self._runners.get(key)
        if overrides and not (isinstance(runner, SharedSubgraphRunner) and overrides <= runner.constants.keys()):
            key = key, overrides
        try:
            if key not in self._runners:
                self._runners[key] = self._create_runner(is_original, feed)
            return self._runners[key].run(feed)[0]
        except NodeError as error:
            raise RegionRunError(is_original, error) from None

    def _run_both(self, probe: Probe) -> tuple[Feed, Any, Any]:
        original_feed, candidate_feed = self.create_feeds(probe)
        return original_feed, self.run_side(True, original_feed), self.run_side(False, candidate_feed)

    def _create_runner(self, is_original: bool, feed: Feed) -> SubgraphRunner | SharedSubgraphRunner:
        model = self.context.original if is_original else self.context.candidate
        output = self.region.output.original if is_original else self.region.output.candidate
        runner = self.context.sessions.create_runner(model.graph, model.constants, [output], feed)
        if not is_original and isinstance(runner, SubgraphRunner):
            # onnxruntime leaves index arithmetic to the CPU on purpose.
            nodes = (node for node in self.region.candidate if node.inputs and model.is_data_dependent(node))
            runner.verify_placement(node for node in nodes if model.get_dtype(node.get_dependencies()[0]) != np.int64)
        return runner


def _stack(rows: tuple[Array, ...]) -> Array:
    return rows[0][None] if len(rows) == 1 else np.stack(rows)
