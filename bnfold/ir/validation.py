"""Distinguish an invalid model from a bug in bnfold.

Validating every node before a fold would double its time. So nodes are assumed to match their schemas, and onnx's
checker runs only after an unexpected exception.
"""

import onnx

from bnfold.errors import ModelError
from bnfold.ir.graph import Graph, Node
from bnfold.ir.shape_inference import ShapeInference
from bnfold.ir.shape_rules import ONNX_ERRORS, InferenceContext, run_onnx_inference
from bnfold.storage.model import StoredModel


def require_valid(model: StoredModel) -> None:
    """Raise a ModelError that names the first node of `model` that violates its operator's schema."""
    graph = Graph(model)
    shapes = ShapeInference(graph)
    for node in graph.list_nodes():
        if not onnx.defs.has(node.op, graph.opset):
            continue
        try:
            _check_attributes(node, graph)
            run_onnx_inference(InferenceContext(node, shapes.get_type, shapes.constants, graph.opset))
        except ONNX_ERRORS as error:
            cause = str(error).strip().splitlines()[0]
            raise ModelError(f"{model.name} is invalid at {node}: {cause}; export it again") from None


def _check_attributes(node: Node, graph: Graph) -> None:
    if node.bodies or node.op == "Constant":
        return  # their tensors may be payload references, which the checker would reject
    context = onnx.checker.C.CheckerContext()
    context.ir_version = graph.model.proto.ir_version
    context.opset_imports = {"": graph.opset, "ai.onnx": graph.opset}
    onnx.checker.check_node(node.proto, context)
