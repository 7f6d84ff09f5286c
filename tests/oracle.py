"""Assert the invariants of a fold with onnx and onnxruntime only, independently of bnfold's equivalence check."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import bnfold
from tests.builder import copy_model, get_weights

ARITHMETIC_OPS = set("BatchNormalization Conv ConvTranspose Gemm MatMul Add Sub Mul Div Sum".split())
RELATIVE_TOLERANCES = {"float16": 2e-2, "float32": 1e-4, "float64": 1e-9}
RESIZE_SCALES = [1, 1, 2, 2]  # The only float32 initializer of the random graphs that determines a shape.

ort.set_default_logger_severity(3)  # Kernels warn of deprecated attributes through the default logger.


def iter_nodes(graph):
    """Yield the nodes of `graph` and of its subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from iter_nodes(attribute.g)


def count_arithmetic_ops(model):
    """Return a Counter of the `ARITHMETIC_OPS` in `model`, with BatchNormalization abbreviated to "BN"."""
    op_types = (node.op_type for node in iter_nodes(model.graph) if node.op_type in ARITHMETIC_OPS)
    return Counter(op_type.replace("BatchNormalization", "BN") for op_type in op_types)


def get_defined_names(model):
    node_outputs = {name for node in model.graph.node for name in node.output if name}
    return {tensor.name for tensor in model.graph.initializer} | node_outputs


def get_unused_names(model):
    """Return the names of the unused initializers, and of the outputs of nodes that have no used output."""
    used_names = {name for node in iter_nodes(model.graph) for name in node.input}
    used_names |= {output.name for output in model.graph.output}
    live_nodes = [node for node in model.graph.node if used_names.intersection(node.output)]
    return get_defined_names(model) - used_names - {name for node in live_nodes for name in node.output}


def add_outputs(model, names):
    """Return a copy of `model` whose graph outputs are the tensors `names`."""
    copy = copy_model(model)
    del copy.graph.output[:]
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return copy


def generate_inputs(model, seed=0):
    """Return a random feed. A dynamic dimension is 6 + its axis, and a bool input is true for an odd `seed`."""
    rng, feed = np.random.default_rng(seed), {}
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    for info in model.graph.input:
        if info.name in initializer_names:
            continue
        tensor_type = info.type.tensor_type
        shape = [dim.dim_value if dim.dim_value > 0 else 6 + axis for axis, dim in enumerate(tensor_type.shape.dim)]
        dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        feed[info.name] = np.full(shape, seed % 2, bool) if dtype == np.bool_ else rng.normal(size=shape).astype(dtype)
    return feed


def _create_session_options():
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return options


def run_model(model, feed, optimized_path=None):
    """Run a ModelProto or a model file without graph optimizations, or with them if `optimized_path` is set."""
    options, levels = _create_session_options(), ort.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED if optimized_path else levels.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(optimized_path or "")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, feed)


def run_optimized(model, feed):
    """Run with all graph optimizations, and with integer kernels that do not saturate on any processor."""
    options = _create_session_options()
    options.add_session_config_entry("session.x64quantprecision", "1")
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feed)


def run_node_by_node(model, feed, before_node=lambda node, values: None):
    """Return every tensor by name, calling `before_node(node, values)` before each node runs.

    One session per node rounds each tensor to its own dtype, as a GPU does. Within one session, the CPU provider
    passes float32 between float16 nodes.
    """
    values = get_weights(model) | feed
    for node in model.graph.node:
        before_node(node, values)
        node_feed = {name: values[name] for name in node.input if name}
        inputs = [_make_value_info(name, value) for name, value in node_feed.items()]
        graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
        node_model = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
        values.update(zip(node.output, run_model(node_model, node_feed), strict=True))
    return values


def _make_value_info(name, value):
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)


def _as_array(value):
    """Return a tensor unchanged, and the elements of a sequence as one vector."""
    return np.concatenate([tensor.ravel() for tensor in value]) if isinstance(value, list) else value


def assert_close(expected, actual, name=""):
    """Assert equal shape and dtype, and an error within `RELATIVE_TOLERANCES` of the largest expected magnitude."""
    expected, actual = _as_array(expected), _as_array(actual)
    assert expected.shape == actual.shape, name
    assert expected.dtype == actual.dtype, name
    tolerance = RELATIVE_TOLERANCES.get(expected.dtype.name, 0)
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    assert np.abs(expected - actual).max(initial=0) <= tolerance * max(np.abs(expected).max(initial=0), 1e-2), name


def convert_to_float32(model):
    """Return a float32 copy of the float16 `model`."""
    copy = copy_model(model)
    for tensor in copy.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for info in *copy.graph.input, *copy.graph.output:
        info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    del copy.graph.value_info[:]
    return copy


def assert_float16_accuracy(model, folded_model, feed):
    """Assert that, against a float32 run, the error of `folded_model` is at most 8 times that of `model`, plus 1%.

    An output is skipped if `model` itself has a non-finite tensor, or an error of 10% in that output.

    Returns:
        Whether every output was compared. The caller must assert on this, or count it.
    """
    float32_feed = {name: array.astype(np.float32) for name, array in feed.items()}
    expected_outputs = run_model(convert_to_float32(model), float32_feed)
    original_values, folded_values = run_node_by_node(model, feed), run_node_by_node(folded_model, feed)
    if not all(np.isfinite(_as_array(value)).all() for value in original_values.values()):
        return False
    compared_count = 0
    for output, expected in zip(model.graph.output, expected_outputs, strict=True):
        max_abs = np.abs(expected).max()
        original_error = np.abs(original_values[output.name] - expected).max()
        if original_error < 0.1 * max_abs + 1e-3:
            folded_error = np.abs(folded_values[output.name] - expected).max()
            assert folded_error <= 8 * original_error + 1e-2 * max(max_abs, 1e-2), output.name
            compared_count += 1
    return compared_count == len(expected_outputs)


def assert_within_weight_sensitivity(model, folded_model, feed):
    """Assert that the outputs differ by at most 8 times the effect of perturbing the weights of `model` by 2 ulp.

    A fixed tolerance is too strict for a dead channel, whose BatchNorm amplifies rounding errors.
    """
    perturbed_models = [_perturb_weights(model, seed) for seed in range(6)]
    runs = [run_model(variant, feed) for variant in (model, folded_model, *perturbed_models)]
    for output, expected, actual, *perturbed in zip(model.graph.output, *runs, strict=True):
        tolerance = 8 * np.abs(perturbed - expected).max() + 1e-4 * max(np.abs(expected).max(), 1e-2)
        assert np.abs(actual - expected).max() <= tolerance, output.name


def _perturb_weights(model, seed):
    copy, rng = copy_model(model), np.random.default_rng(seed)
    for tensor in copy.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.dtype == np.float32 and values.tolist() != RESIZE_SCALES:
            values = values * (1 + rng.choice([-2.4e-7, 2.4e-7], values.shape))
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(values, np.float32), tensor.name))
    return copy


def _assert_portable_quantization(model, folded_model):
    """Assert that scales are positive, and that only symmetric int8 or int32 tensors became per-channel."""
    was_portable = all(is_portable for _, is_portable in _iter_dequantizer_scales(model))
    for scale, is_portable in _iter_dequantizer_scales(folded_model):
        assert (scale > 0).all()
        assert is_portable or not was_portable


def _iter_dequantizer_scales(model):
    """Yield each DequantizeLinear's scale, and whether it is per-tensor or belongs to symmetric int8 or int32."""
    weights = get_weights(model)
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear":
            scale = weights[node.input[1]]
            zero_point = weights[node.input[2]] if node.input[2:] else np.zeros((), weights[node.input[0]].dtype)
            is_symmetric = zero_point.dtype in (np.int8, np.int32) and not zero_point.any()
            yield scale, scale.size == 1 or is_symmetric


def assert_quantized_outputs_close(model, folded_model, feed, output_step):
    """Assert that the outputs differ by at most one `output_step` plus rounding, with and without optimizations."""
    _assert_portable_quantization(model, folded_model)
    (unoptimized,) = run_model(model, feed)
    for run in run_model, run_optimized:
        (expected,), (actual,) = run(model, feed), run(folded_model, feed)
        optimization_error = np.abs(expected - unoptimized).max()
        tolerance = 1.01 * output_step + optimization_error + 1e-3 * np.abs(expected).max()
        assert np.abs(actual - expected).max() <= tolerance


def _assert_named_tensors_preserved(model, folded_model):
    """Assert that every tensor whose name is in both models has the same values in both."""
    names = sorted(get_defined_names(model) & get_defined_names(folded_model))
    assert {output.name for output in model.graph.output} <= {*names, *(info.name for info in model.graph.input)}
    for seed in range(2):
        feed = generate_inputs(model, seed)
        runs = [run_model(add_outputs(variant, names), feed) for variant in (model, folded_model)]
        for name, expected, actual in zip(names, *runs, strict=True):
            assert_close(expected, actual, name)


def _assert_structure_preserved(model, folded_model):
    """Assert that metadata, inputs, outputs and node order are unchanged, and that no tensor became unused."""
    for field in "ir_version", "opset_import", "metadata_props", "doc_string", "producer_name":
        assert getattr(folded_model, field) == getattr(model, field)
    graphs = model.graph, folded_model.graph
    assert folded_model.graph.output == model.graph.output

    weight_names = {tensor.name for graph in graphs for tensor in graph.initializer}
    inputs, folded_inputs = ([info for info in graph.input if info.name not in weight_names] for graph in graphs)
    assert folded_inputs == inputs

    common_names = set.intersection(*({node.name for node in graph.node} for graph in graphs)) - {""}
    order, folded_order = ([node.name for node in graph.node if node.name in common_names] for graph in graphs)
    assert folded_order == order
    assert get_unused_names(folded_model) <= get_unused_names(model)


def fold_and_assert_invariants(model, **options):
    """Return `bnfold.fold(model, **options)` after asserting the guarantees that docs/folding.md lists."""
    serialized = model.SerializeToString()
    result = bnfold.fold(model, **options)
    folded_model = result.model
    assert model.SerializeToString() == serialized
    onnx.checker.check_model(folded_model, full_check=True)
    _assert_named_tensors_preserved(model, folded_model)
    _assert_structure_preserved(model, folded_model)

    # Every remaining BatchNormalization has a record, whose reason names tensors of the original model.
    op_counts = count_arithmetic_ops(folded_model)
    if not folded_model.functions:
        assert sum(kept.op == "BatchNormalization" for kept in result.kept + result.per_example) == op_counts["BN"]
    if not result.respelled:
        assert not [kept for kept in result.kept if "_folded'" in kept.reason]

    if options.get("leftovers", "keep") == "keep" and not model.functions:
        assert op_counts.total() <= count_arithmetic_ops(model).total()

    # The fold is deterministic and idempotent.
    options["verify"] = False
    assert bnfold.fold(serialized, **options).model == folded_model
    assert bnfold.fold(folded_model, **options).model == folded_model
    return result


def assert_remaining_ops(model, op_types, **options):
    """Call `fold_and_assert_invariants`, and assert that exactly the space-separated arithmetic `op_types` remain."""
    result = fold_and_assert_invariants(model, **options)
    assert count_arithmetic_ops(result.model) == Counter(op_types.split())
    return result
