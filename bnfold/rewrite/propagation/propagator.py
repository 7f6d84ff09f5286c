"""Propagation of an affine map through the graph, until layers have absorbed all of it.

There are two sweeps. The backward sweep, in reverse topological order, makes producers compute affine(x) instead of
x. The forward sweep, in topological order, compensates the consumers whose input has changed, by propagating the
difference to layers that can absorb it.

In this example the edge into `b` must receive 2x + 1, and another convolution also consumes x:

          Conv A                       Conv A'        backward: W' = 2W and b' = 2b + 1
            | x                          | 2x + 1
        +---+----+                   +---+----+       fan-out: Conv C now receives 2x + 1, so it
        |        |                   |        |       requires the inverse, (y - 1) / 2
        b      Conv C                b      Conv C'   forward: W' = W / 2 and b' = b - sum(W) / 2

Each sweep visits a node at most once, and calls the PropagationRule of its operator.
"""

import heapq
from collections.abc import Iterator

from bnfold.ir.graph import Edge, Node, Value, reads_values
from bnfold.rewrite import numerics
from bnfold.rewrite.propagation.affine import IDENTITY, AffineMap
from bnfold.rewrite.propagation.pending_edits import PendingEdits
from bnfold.rewrite.propagation.rules.base import PropagationRule, SlotAffines
from bnfold.rewrite.propagation.rules.registry import find_rule, require_rule
from bnfold.rewrite.rejection import RewriteRejection

# Many maps reach the same junctions (fan-outs and sums). These limits keep the total time linear.
MAX_JUNCTIONS = 64
MAX_CONSUMERS = 64  # of one tensor


class _NodeQueue:
    """Nodes with an affine map for some of their slots, ordered topologically or in reverse."""

    def __init__(self, is_backward: bool) -> None:
        self._direction = -1 if is_backward else 1
        self._heap: list[tuple[int, float, Node]] = []
        self._affines: dict[Node, SlotAffines] = {}

    def enqueue(self, node: Node) -> SlotAffines:
        """Add `node` unless it is queued, and return its maps for the caller to update."""
        if node not in self._affines:
            self._affines[node] = {}
            heapq.heappush(self._heap, (node.scope.index, self._direction * node.order, node))
        return self._affines[node]

    def drain(self) -> Iterator[tuple[Node, SlotAffines]]:
        while self._heap:
            *_, node = heapq.heappop(self._heap)
            yield node, {slot: affine for slot, affine in self._affines.pop(node).items() if affine}


class AffinePropagator:
    """The two sweeps. They record their changes in `pending`, and raise a RewriteRejection if a node blocks them."""

    def __init__(
        self, pending: PendingEdits, adjacent_only: bool = False, max_junctions: float = MAX_JUNCTIONS
    ) -> None:
        self._pending, self._adjacent_only = pending, adjacent_only
        self._remaining_junctions = max_junctions
        self._requests: dict[Edge, AffineMap] = {}  # the edge must receive affine(original tensor)
        self._backward_queue = _NodeQueue(is_backward=True)  # the node must produce affine(original output)
        self._forward_queue = _NodeQueue(is_backward=False)  # the node requires affine(modified input)
        self._first_fan_out: Edge | None = None

    def propagate_backward(self, edge: Edge, affine: AffineMap) -> None:
        """Make `edge` receive affine(tensor). Other consumers that are affected are queued for the forward sweep."""
        self._request(edge, affine)
        for node, affines in self._backward_queue.drain():
            for slot, requested in affines.items():
                self._change_output(node, slot, requested)
            rule = self._enter(node)
            for slot, required in rule.backward(self._pending, node, affines).items():
                if rule.input_may_exceed_output:
                    self._require_float16_range(required, node.get_input(slot))
                self._request((node, slot), required)

    def enqueue_forward(self, value: Value, affine: AffineMap) -> None:
        """Record that the consumers of `value` require affine(modified value)."""
        if affine:
            for node, slot in self._mark_changed(value):
                affines = self._forward_queue.enqueue(node)
                affines[slot] = affine.compose(affines.get(slot, IDENTITY))

    def propagate_forward(self, span_affine: AffineMap = IDENTITY) -> None:
        """Propagate the queued maps into layers. The consumers of the removed span also require `span_affine`."""
        try:
            self._sweep_forward(span_affine)
        except RewriteRejection as rejection:
            if self._first_fan_out is None or rejection.code in ("ill-conditioned", "too-far"):
                raise
            raise _make_fan_out_rejection(self._first_fan_out, rejection) from None

    def precheck_forward(self, edges: list[Edge], affine: AffineMap) -> None:
        """Reject early what the forward sweep certainly would. That avoids traversing a whole ResNet or DenseNet."""
        nodes, visited = [node for node, _ in edges], set()
        while nodes and affine:
            node = nodes.pop()
            rule = find_rule(node)
            if rule and rule.precheck and node not in visited:
                visited.add(node)
                outputs = rule.precheck(self._pending, node, affine)
                nodes += (consumer for value in outputs for consumer, _ in value.uses)

    def _request(self, edge: Edge, affine: AffineMap) -> None:
        """The first request for a tensor determines its new values. Its other consumers are compensated."""
        if not affine:
            return
        consumer, slot = edge
        value = consumer.get_input(slot)
        if value.producer is None:
            raise RewriteRejection("no-layer", f"{value} is a graph input or a constant")
        if value.scope is not consumer.scope:
            raise RewriteRejection("no-layer", f"{value} is produced outside this subgraph")
        self._requests[edge] = affine
        self._backward_queue.enqueue(value.producer).setdefault(value.producer.outputs.index(value), affine)

    def _change_output(self, node: Node, slot: int, affine: AffineMap) -> None:
        value = node.outputs[slot]
        assert value
        require_rule(node)  # a producer without a rule is a clearer reason than any of its consumers
        if len(value.uses) > MAX_CONSUMERS:
            raise RewriteRejection("too-far", f"{value} has {len(value.uses)} consumers (the limit is {MAX_CONSUMERS})")
        if other_edges := [edge for edge in self._mark_changed(value) if self._requests.get(edge) is not affine]:
            self._compensate(other_edges, value, affine)

    def _compensate(self, edges: list[Edge], value: Value, affine: AffineMap) -> None:
        """Handle a fan-out: `value` becomes affine(value), which `edges` did not request."""
        self._first_fan_out = self._first_fan_out or edges[0]
        if self._adjacent_only:
            raise RewriteRejection("other-reader", f"{value} is also consumed by {edges[0][0]}")
        self._count_junction()
        dtype = self._pending.context.get_dtype(value)
        inverse = numerics.invert_at_fan_out(affine, self._pending.get_statistics(), value, dtype)
        for edge in edges:
            node, slot = edge
            required = self._forward_queue.enqueue(node)[slot] = inverse.compose(self._requests.get(edge, IDENTITY))
            try:
                self.precheck_forward([edge], required)
            except RewriteRejection as rejection:
                raise _make_fan_out_rejection(edge, rejection) from None

    def _sweep_forward(self, span_affine: AffineMap) -> None:
        span = self._pending.span
        if span and span_affine:
            self._forward_queue.enqueue(span.edge[0])
        for node, affines in self._forward_queue.drain():
            if span and node is span.edge[0]:
                self.enqueue_forward(span.result, affines.get(span.edge[1], IDENTITY).compose(span_affine))
            elif affines:
                self._transfer_forward(node, affines)

    def _transfer_forward(self, node: Node, affines: SlotAffines) -> None:
        rule = self._enter(node)
        if rule.requires_equal_scales:
            self._count_junction()
        for slot, required in rule.forward(self._pending, node, affines).items():
            if value := node.outputs[slot]:
                if rule.output_may_exceed_input:
                    self._require_float16_range(required.invert(), value)
                self.enqueue_forward(value, required)

    def _mark_changed(self, value: Value) -> list[Edge]:
        """Record that the elements of `value` change, and return the edges that read them."""
        if value.is_graph_output:
            raise RewriteRejection("graph-output", f"{value} is a graph output")
        if value.is_exposed:
            raise RewriteRejection("other-reader", f"{value} is consumed inside a subgraph")
        self._pending.changed[value] = None
        return [edge for edge in value.uses if reads_values(*edge)]

    def _enter(self, node: Node) -> PropagationRule:
        rule = require_rule(node)
        self._pending.context.require_editable(node)
        if self._adjacent_only and not rule.is_adjacent:
            raise RewriteRejection("not-adjacent", f"the preceding {node} is not a layer, and --adjacent-only is set")
        self._pending.crossed.append(node)
        return rule

    def _require_float16_range(self, growth: AffineMap, value: Value) -> None:
        dtype = self._pending.context.get_dtype(value)
        if numerics.is_half(dtype):  # the statistics are computed only if needed
            numerics.require_float16_range(growth, self._pending.get_statistics(), value, dtype)

    def _count_junction(self) -> None:
        self._remaining_junctions -= 1
        if self._remaining_junctions < 0:
            raise RewriteRejection("too-far", f"the fold would cross more than {MAX_JUNCTIONS} fan-outs and sums")


def _make_fan_out_rejection(edge: Edge, cause: RewriteRejection) -> RewriteRejection:
    node, slot = edge
    return cause.copy("other-reader", prefix=f"{node.get_input(slot)} is also consumed by {node}, and ")
