"""Recognition of normalizations whose statistics come from each example, which are never removed."""

from bnfold.ir.constant_ops import is_training_mode
from bnfold.ir.graph import BATCH_NORM, Node, Value
from bnfold.ir.traversal import MAX_PATTERN_DEPTH, find_source, iter_consumers
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.propagation.rules.batch_norm import GAMMA, MEAN

PER_EXAMPLE_OPS = ("LayerNormalization", "RMSNormalization", "GroupNormalization", "InstanceNormalization")
PER_EXAMPLE_REASON = "its statistics are computed from each example, so it is not a constant scale and shift"


def is_per_example_batch_norm(context: RewriteContext, node: Node) -> bool:
    """Keras and PyTorch code reshapes the examples into the channels of a batch of one, to normalize each separately.

    Unlike a BatchNorm that was exported in training mode, that node has no learned gamma.
    """
    if not _has_per_example_pattern(node) or (context.shapes(node.get_input(0)) or ())[:1] != (1,):
        return False
    gamma = context.constants(node.get_input(GAMMA))
    return gamma is None or bool((gamma.to_numpy() == 1).all())


def follows_per_example_batch_norm(value: Value) -> bool:
    """Whether `value` is the reshaped output of such a node, so that a Mul and an Add on it belong to the LayerNorm."""
    node = find_source(value, lambda producer: _is_cast(producer) or producer.op == "Reshape", max_depth=2).producer
    return node is not None and _has_per_example_pattern(node)


def _has_per_example_pattern(node: Node) -> bool:
    if node.op != BATCH_NORM or not _is_between_reshapes(node) or node.get_input(GAMMA).depends_on_data:
        return False
    source = node.get_input(0)
    mean_source = find_source(node.get_input(MEAN), lambda other: other is not source.producer, MAX_PATTERN_DEPTH)
    return is_training_mode(node) or mean_source is source


def _is_between_reshapes(node: Node) -> bool:
    producer = find_source(node.get_input(0), _is_cast).producer
    neighbors = [producer, *iter_consumers(node.output, _is_cast)]
    return len(neighbors) > 1 and all(neighbor and neighbor.op == "Reshape" for neighbor in neighbors)


def _is_cast(node: Node) -> bool:
    return node.op in ("Cast", "Identity")
