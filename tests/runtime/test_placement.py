"""The proof of placement, on a real provider and on recorded assignments."""

from types import SimpleNamespace

import onnx
import pytest

from bnfold.runtime import providers
from bnfold.runtime.placement import PlacementError, verify_placement
from bnfold.runtime.providers import CPU, ExecutionProvider, NodeAssignment
from bnfold.runtime.sessions import SessionFactory
from bnfold.storage.model import copy_proto
from bnfold.storage.reader import read_model
from tests.runtime.devices import PROVIDER, requires_device, requires_webgpu

# GPU providers have no kernel for either operator. The CPU runs the first; the second is expanded as a function.
CPU_OP = "MeanVarianceNormalization"
GROUP_NORM = "GroupNormalization<num_groups=1>(x, b, b)"


def parse_graph(nodes):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        g (float[1, 2, 4, 4] x, bool condition) => (float[1, 2, 4, 4] y)
        <float[2, 2, 1, 1] w = {{1, 2, 3, 4}}, float[2] b = {{1, 2}}, int64 two = {{2}}>
        {{ {nodes} }}
    """)


def make_if(then_nodes, else_nodes="e = Relu(x)"):
    branches = f"then_branch=g1() => (float[] t) {{{then_nodes}}}, else_branch=g2() => (float[] e) {{{else_nodes}}}"
    return f"[changed] y = If(condition)<{branches}>"


def verify_graph(nodes):
    """Prove the placement of the node named "changed"."""
    provider = ExecutionProvider(PROVIDER, [], 60, exact=True)
    model = read_model(parse_graph(nodes))
    proto = copy_proto(model.proto)
    session = SessionFactory(provider).create_session(model, proto)
    verify_placement(provider, session, proto, {"changed": "the changed node"})


@requires_device
@pytest.mark.parametrize(
    "nodes",
    [
        pytest.param("[changed] c = Conv(x, w) [n1] s = Shape(c) [n2] y = Reshape(c, s)", id="layout"),
        pytest.param(f"[changed] c = Conv(x, w) [n1] y = {CPU_OP}(c)", id="other-node-on-cpu"),
        pytest.param("[changed] y = Mish(x)", id="function"),
        pytest.param(f"[changed] y = {GROUP_NORM}", id="function-with-shape-arithmetic"),
        pytest.param(f"[changed] n = {GROUP_NORM} [n1] y = {CPU_OP}(n)", id="function-and-other-node-on-cpu"),
        pytest.param(make_if("t = Conv(x, w)"), id="body"),
        pytest.param(make_if("s = Shape(x) m = Max(s, two) v = Min(m, s) t = Reshape(x, v)"), id="body-with-shapes"),
    ],
)
def test_verify_placement_accepts_transformed_nodes(nodes):
    verify_graph(nodes)


@requires_device
@pytest.mark.parametrize(
    "nodes",
    [
        pytest.param(f"[n1] c = Conv(x, w) [changed] y = {CPU_OP}(c)", id="no-kernel"),
        pytest.param(make_if(f"c = Conv(x, w) t = {CPU_OP}(c)"), id="no-kernel-in-body"),
        pytest.param(
            make_if("s = Shape(x) t = Reshape(x, s)", f"s = {CPU_OP}(x) e = Relu(s)"), id="name-in-both-bodies"
        ),
    ],
)
def test_verify_placement_rejects_arithmetic_on_cpu(nodes):
    with pytest.raises(PlacementError) as raised:
        verify_graph(nodes)
    assert raised.value.node_name == "changed"


@requires_webgpu
def test_verify_placement_rejects_conv_forced_to_cpu(monkeypatch):
    monkeypatch.setitem(providers._FULL_PRECISION_OPTIONS, "WebGpuExecutionProvider", {"forceCpuNodeNames": "changed"})
    with pytest.raises(PlacementError):
        verify_graph("[changed] c = Conv(x, w) [n1] y = Conv(c, w)")


@requires_webgpu
def test_verify_placement_rejects_function_body_on_cpu():
    """WebGPU has no float64 kernels, and `stash_type=11` makes part of the function body float64."""
    with pytest.raises(PlacementError):
        verify_graph("[changed] y = GroupNormalization<num_groups=1, stash_type=11>(x, b, b)")


@pytest.mark.parametrize(
    ("record", "is_proven"),
    [
        ([("changed_token_3", "Conv", "GPU"), ("Gather", "Gather", CPU)], True),
        ([("", "Mul", "GPU"), ("n1", "Relu", CPU)], True),
        ([("changed_token_3", "Conv", CPU), ("n1", "Relu", "GPU")], False),
        ([("", "Mul", "GPU"), ("", "Add", CPU)], False),
        ([("changed_token_3_token_4", "Conv", CPU), ("n1", "Relu", "GPU")], False),
        ([], False),
    ],
)
def test_verify_placement_fails_closed(record, is_proven):
    proto = parse_graph("[changed] c = Conv(x, w) [n1] y = Relu(c) unnamed = Shape(c)")
    model = read_model(copy_proto(proto))
    provider = ExecutionProvider("cpu", [], 60, exact=True)
    session = SessionFactory(provider).create_session(model, proto)
    fake_provider = SimpleNamespace(
        name="GPU",
        is_cpu=False,
        get_node_assignments=lambda session: [NodeAssignment(*entry) for entry in record],
        create_session=provider.create_session,
        create_session_options=provider.create_session_options,
    )
    if is_proven:
        verify_placement(fake_provider, session, proto, {"changed": "the changed node"})
    else:
        with pytest.raises(PlacementError):
            verify_placement(fake_provider, session, proto, {"changed": "the changed node"})
