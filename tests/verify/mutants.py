"""Random mutations of folded networks, and an oracle for their harm that is independent of bnfold's check."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import bnfold
from tests.builder import copy_model
from tests.verify.networks import FAMILIES

MUTANTS_PER_NETWORK = 5
# Fractions of an output's range. In int8, one flipped quantization step moves an output by about 1%.
HARM_THRESHOLDS = {"float32": 1e-3, "float16": 5e-2, "int8": 5e-2}
# The keywords of `bnfold.check`, and the error that is harmful in spite of them.
USER_TOLERANCES = {
    "default": ({}, 0),
    "strict": ({"rtol": 1e-5, "atol": 1e-6}, 0),
    "loose": ({"rtol": 1e-3, "atol": 1e-5}, 1e-1),
}
FAMILY_CYCLE = ("cnn", "transformer", "cnn", "tabular", "cnn", "transformer", "detector")
OPERATOR_REPLACEMENTS = {
    "Relu": ("Abs", "Identity", "Softplus"), "Add": ("Sub",), "Sub": ("Add",), "Mul": ("Add", "Div"), "Div": ("Mul",),
    "Tanh": ("Softsign", "Sigmoid"), "Erf": ("Tanh",), "Sin": ("Cos",), "Round": ("Floor", "Ceil"),
    "HardSwish": ("Relu",), "GlobalAveragePool": ("GlobalMaxPool",), "Softmax": ("LogSoftmax",),
    "Greater": ("Less", "GreaterOrEqual"), "Less": ("LessOrEqual",), "Equal": ("LessOrEqual", "GreaterOrEqual"),
    "And": ("Or",), "Or": ("Xor",), "Xor": ("Or",), "IsNaN": ("IsInf",), "BitwiseAnd": ("Mod",),
    "Min": ("Max",), "Max": ("Min",), "ArgMax": ("ArgMin",),
    "ReduceMean": ("ReduceMax", "ReduceSum"), "ReduceSum": ("ReduceMean",), "ReduceL2": ("ReduceL1",),
}  # fmt: skip
STRING_REPLACEMENTS = {b"SAME_UPPER": b"SAME_LOWER", b"nearest": b"linear", b"linear": b"nearest"}


class Mutant(NamedTuple):
    model: onnx.ModelProto
    check_options: dict[str, float]
    traits: dict[str, str]
    description: str
    output_error: float  # see `HarmOracle.measure_error`
    is_harmful: bool


class MutationCase:
    """One random network, its correct fold, and the mutants of that fold. Cases cycle through the families."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.seed, family = seed, FAMILY_CYCLE[seed % len(FAMILY_CYCLE)]
        precision, is_dynamic = choose(rng, FAMILIES[family].precisions), bool(rng.integers(2))
        network = FAMILIES[family](seed, precision, is_dynamic)
        self.original = network.build_model()
        self.folded = bnfold.fold(self.original, verify=False).model
        names = choose(rng, ["kept", "randomized"])
        self.traits = {"family": family, "precision": precision, "sizes": "dynamic" if is_dynamic else "static"}
        self.traits["names"] = names
        self.oracle = HarmOracle(self.original, self.folded, network.generate_feeds(rng), HARM_THRESHOLDS[precision])

    def apply_naming(self, model):
        is_randomized = self.traits["names"] == "randomized"
        return randomize_names(model, np.random.default_rng(self.seed)) if is_randomized else model

    def create_mutants(self):
        """A network that amplifies rounding on every feed has none, since their harm could not be judged."""
        return [self.create_mutant(index) for index in range(MUTANTS_PER_NETWORK)] if self.oracle.samples else []

    def create_mutant(self, index):
        """Return a mutant of the fold that loads, and runs on at least one feed."""
        rng = np.random.default_rng([self.seed, index])
        for attempt in itertools.count():
            if attempt % 30 == 0:  # a network may have nothing that one kind of mutation applies to
                mutate = choose(rng, MUTATIONS)
            model = copy_model(self.folded)
            graph = choose(rng, list(iterate_graphs(model.graph)))
            description = mutate(graph, rng)
            output_error = self.oracle.measure_error(model) if description and model != self.folded else None
            if output_error is not None:
                break
        precision = self.traits["precision"]
        tolerances = choose(rng, ["default", "default", *USER_TOLERANCES]) if precision == "float32" else "default"
        check_options, min_harmful_error = USER_TOLERANCES[tolerances]
        traits = self.traits | {
            "mutation": mutate.__name__.removeprefix("mutate_"),
            "scope": "main graph" if graph.name == model.graph.name else "subgraph",
            "tolerances": tolerances,
        }
        is_harmful = output_error > max(HARM_THRESHOLDS[precision], min_harmful_error)
        return Mutant(self.apply_naming(model), check_options, traits, description, output_error, is_harmful)


class HarmOracle:
    """Compares a mutant's outputs with those of the correct fold, on valid inputs of many amplitudes and shapes.

    A feed is dropped if the correct fold itself differs from the original by over a quarter of `harm_threshold`
    on it, since an error on such a feed is amplified rounding.
    """

    def __init__(self, original, folded, feeds, harm_threshold):
        original_session, folded_session = create_session(original), create_session(folded)
        self.samples = []
        for feed in feeds:
            expected = folded_session.run(None, feed)
            errors = map(compute_relative_error, original_session.run(None, feed), expected, strict=True)
            if max(errors) <= harm_threshold / 4:
                self.samples.append((feed, expected))

    def measure_error(self, model):
        """Return the largest output error: infinite if `model` fails on some feeds, None if on the first."""
        errors = []
        try:
            onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
            session = create_session(model)
            for feed, expected in self.samples:
                errors.extend(map(compute_relative_error, expected, session.run(None, feed), strict=True))
        except Exception:  # onnxruntime's exceptions share no narrower base class
            return np.inf if errors else None
        return max(errors)


def create_session(model):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


@np.errstate(all="ignore")
def compute_relative_error(expected, actual):
    """Return the largest difference as a fraction of the range of `expected`. Unequal integers give infinity."""
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return 0.0 if np.array_equal(expected, actual) else np.inf
    is_finite = np.isfinite(expected)
    expected, actual = expected[is_finite].astype(np.float64), actual[is_finite].astype(np.float64)
    differences = np.nan_to_num(np.abs(expected - actual), nan=np.inf, posinf=np.inf)
    return float(differences.max(initial=0) / np.abs(expected).max(initial=1e-3))


def choose(rng, choices):
    return choices[rng.integers(len(choices))] if len(choices) else None


def iterate_graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from iterate_graphs(attribute.g)


def randomize_names(model, rng):
    """Return a copy with new names for all internal tensors, and its nodes in a random topological order."""
    copy = copy_model(model)
    interface_names = {"", *(info.name for info in (*copy.graph.input, *copy.graph.output))}
    numbers = iter(rng.permutation(10_000))
    rename = functools.cache(lambda name: name if name in interface_names else f"t{next(numbers)}")
    for graph in iterate_graphs(copy.graph):
        for entry in *graph.input, *graph.output, *graph.initializer, *graph.value_info:
            entry.name = rename(entry.name)
        for node in graph.node:
            node.name = ""
            node.input[:], node.output[:] = list(map(rename, node.input)), list(map(rename, node.output))
    shuffle_nodes(copy.graph, rng)
    return copy


def shuffle_nodes(graph, rng):
    def collect_inputs(node):
        bodies = (body for entry in node.attribute if entry.HasField("g") for body in iterate_graphs(entry.g))
        return {*node.input, *(name for body in bodies for inner_node in body.node for name in inner_node.input)}

    pending, ordered = [(node, collect_inputs(node)) for node in graph.node], []
    unavailable = {name for node in graph.node for name in node.output}
    while pending:
        ready = [index for index, (_, inputs) in enumerate(pending) if unavailable.isdisjoint(inputs)]
        ordered.append(pending.pop(choose(rng, ready))[0])
        unavailable.difference_update(ordered[-1].output)
    del graph.node[:]
    graph.node.extend(ordered)


# Each mutation edits `graph` in place and returns a description, or None if it does not apply.


def mutate_weight(graph, rng):
    """Scale, shift, zero or shuffle one element, a row, a column, the last rows or all of a large tensor."""
    tensor = choose(rng, [t for t in graph.initializer if np.prod(t.dims) > 4 and t.data_type != t.INT64])
    if tensor is None:
        return None
    values = numpy_helper.to_array(tensor).copy()
    element = [slice(index, index + 1) for index in map(rng.integers, values.shape)]
    selections = {
        "element": tuple(element),
        "row": element[0],
        "column": (slice(None), *element[1:2]),
        "last rows": slice(element[0].start, None),
        "all": ...,
    }
    selection = choose(rng, list(selections))
    view = values[selections[selection]]
    replacements = {f"times {factor}": view * factor for factor in (1.01, 1.1, 2.0, -1.0, 0.0)}
    replacements |= {"plus 0.1": view + 0.1, "shuffled": rng.permutation(view.ravel()).reshape(view.shape)}
    change = choose(rng, list(replacements))
    view[...] = np.clip(replacements[change], -127, 127) if values.dtype == np.int8 else replacements[change]
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return f"{selection} of {describe_initializer(graph, tensor)} {change}"


@np.errstate(over="ignore")
def mutate_constant(graph, rng):
    """Change a bound, threshold, epsilon, mask value, divisor, index, count, size, scale or zero point."""
    tensor = choose(rng, [t for t in graph.initializer if 0 < np.prod(t.dims) <= 4])
    if tensor is None:
        return None
    values = numpy_helper.to_array(tensor).copy()
    index = rng.integers(values.size)
    old = values.flat[index].item()
    if values.dtype.kind == "f":
        new = choose(rng, [old * 1.01, old * 2, old * 10, old / 1000, -old, old + 0.1, 0])
    else:
        new = choose(rng, [old + 1, old - 1, 1, old * 2, old // 10 or 2])
    if new < 1 and any(node.op_type == "Resize" and tensor.name in node.input for node in graph.node):
        return None  # an empty batch makes onnxruntime abort the process
    values.flat[index] = np.array(new).astype(values.dtype)
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return f"{describe_initializer(graph, tensor)} from {old} to {new}"


def describe_initializer(graph, tensor):
    consumers = [node.op_type for node in graph.node if tensor.name in node.input]
    return f"{'/'.join(consumers)} constant {list(tensor.dims)}"


def mutate_attribute(graph, rng):
    candidates = [
        (node, attribute)
        for node in graph.node
        for attribute in node.attribute
        if attribute.name not in ("to", "group") and attribute.type not in (attribute.GRAPH, attribute.TENSOR)
    ]
    if not candidates:
        return None
    node, attribute = choose(rng, candidates)
    old = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.FLOAT:
        attribute.f *= choose(rng, [1.01, 2, 0.1, 100, 0])
    elif attribute.type == AttributeProto.INT:
        attribute.i = choose(rng, [0, 1, old + 1])
    elif attribute.name == "perm":
        attribute.ints[:] = rng.permutation(old)
    elif attribute.type == AttributeProto.INTS:
        first, second = rng.integers(len(old), size=2)
        attribute.ints[first] += 1
        attribute.ints[second] -= choose(rng, [0, 1]) if attribute.name == "pads" else 0
    else:
        attribute.s = STRING_REPLACEMENTS.get(old, old)
    return f"{node.op_type}.{attribute.name} from {old} to {helper.get_attribute_value(attribute)}"


def mutate_operator(graph, rng):
    node = choose(rng, [node for node in graph.node if node.op_type in OPERATOR_REPLACEMENTS])
    if node is None:
        return None
    old, node.op_type = node.op_type, choose(rng, OPERATOR_REPLACEMENTS[node.op_type])
    return f"{old} replaced by {node.op_type}"


def mutate_edge(graph, rng):
    """Connect an input to another tensor, swap two inputs, drop the last input, or bypass a node."""
    index = rng.integers(len(graph.node))
    node, earlier_outputs = graph.node[index], [name for other in graph.node[:index] for name in other.output]
    change = choose(rng, ["reconnected", "inputs swapped", "last input dropped", "bypassed"])
    description = f"{node.op_type} {change}"
    if not node.input or (change == "reconnected" and not earlier_outputs):
        return None
    if change == "reconnected":
        node.input[rng.integers(len(node.input))] = choose(rng, earlier_outputs[-6:])
    elif change == "inputs swapped":
        node.input[:2] = node.input[:2][::-1]
    elif change == "last input dropped":
        del node.input[-1]
    else:
        node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output[:1], node.name))
    return description


def insert_node(graph, rng):
    """Insert a clamp, or a round trip through a narrower dtype, after a node."""
    index = int(rng.integers(len(graph.node)))
    producer = graph.node[index]
    output = producer.output[0]
    source, temporary = f"{output}_source", f"{output}_temporary"
    producer.output[0] = source
    if rng.integers(2):
        narrow_type = choose(rng, [TensorProto.BFLOAT16, TensorProto.FLOAT16, TensorProto.INT16, TensorProto.FLOAT])
        change = f"round trip through {TensorProto.DataType.Name(narrow_type)}"
        nodes = [("Cast", [source], temporary, {"to": narrow_type}), ("CastLike", [temporary, source], output, {})]
    else:
        op_type, bound = choose(rng, [("Min", 3), ("Min", 50), ("Min", 1000), ("Max", 0), ("Max", -20)])
        change = f"{op_type} with {bound}"
        graph.initializer.append(numpy_helper.from_array(np.int64(bound), f"{output}_bound"))
        nodes = [("CastLike", [f"{output}_bound", source], temporary, {}), (op_type, [source, temporary], output, {})]
    for op_type, inputs, name, attributes in reversed(nodes):
        graph.node.insert(index + 1, helper.make_node(op_type, inputs, [name], **attributes))
    return f"{change} after {producer.op_type}"


MUTATIONS = (mutate_weight, mutate_constant) * 2 + (mutate_attribute, mutate_operator, mutate_edge, insert_node)
