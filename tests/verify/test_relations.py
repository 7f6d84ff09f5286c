"""Models whose internal tensors differ by a scale in each channel, as after folding or balancing."""

import numpy as np
import pytest

import bnfold
from tests.builder import GraphBuilder, build_model, edit_weight, to_int64
from tests.error_injection import inject_weight_error, make_one_percent_error
from tests.verify.mutants import randomize_names
from tests.verify.text_models import HIDE, IMAGE, Choice, ModelPair, draw, replace_elements

WIDTH = 6


class ScaledNetwork:
    """Builds one function with random channel scales of up to 10^±`decades`. A tensor is a name and its scales."""

    def __init__(self, decades, seed, dtype=np.float32):
        self.g, self.decades, self.rng = GraphBuilder(dtype), decades, np.random.default_rng(seed)

    def add_conv(self, tensor, scales=None, k=3, is_depthwise=False, **attributes):
        """Filter 0 is pruned, filter 1 is a constant, and filter 2 is never above zero."""
        name, input_scales = tensor
        scales = 10 ** self.rng.uniform(-self.decades, self.decades, WIDTH) if scales is None else scales
        weight = self.g.signed(WIDTH, 1 if is_depthwise else len(input_scales), k, k).astype(float)
        bias = self.g.signed(WIDTH).astype(float)
        weight[:2], bias[0], bias[2] = 0, 0, -40
        weight *= scales.reshape(-1, 1, 1, 1) / input_scales.reshape(-1, *[1] * (3 if is_depthwise else 2))
        arrays = (array.astype(self.g.dtype) for array in (weight, bias * scales))
        return self.g.Conv(name, *arrays, pads=[k // 2] * 4, group=WIDTH if is_depthwise else 1, **attributes), scales

    def apply(self, op_type, tensor, *operands, **attributes):
        return getattr(self.g, op_type)(tensor[0], *operands, **attributes), tensor[1]

    def build(self):
        """A stem, residual blocks, a stream without activations, a dense block, and a head after Flatten."""
        g, conv, apply = self.g, self.add_conv, self.apply
        x = apply("Relu", conv((g.input((1, 3, 24, 24), name="x"), np.ones(3)), strides=[2, 2]))
        x = apply("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for _ in range(2):
            x = apply("Relu", apply("Add", x, conv(apply("LeakyRelu", conv(x)), x[1])[0]))
        for _ in range(3):
            inner = apply("Relu", conv(apply("Relu", conv(x, k=1)), is_depthwise=True))
            x = apply("Add", x, conv(inner, x[1], k=1)[0])
        for _ in range(3):
            name, scales = apply("PRelu", conv(apply("Relu", x)), g.positive(WIDTH, 1, 1))
            x = g.Concat(x[0], name, axis=1), np.concatenate([x[1], scales])
        name, scales = apply("AveragePool", x, kernel_shape=[3, 3], strides=[3, 3])
        weight = g.signed(5, 4 * len(scales)) / np.repeat(scales, 4)
        return g.model(g.Gemm(g.Relu(g.Flatten(name)), weight.astype(g.dtype), transB=1, out="y"))


@pytest.mark.parametrize(("dtype", "decades"), [(np.float32, 3), (np.float32, 1e-4), (np.float16, 1)])
@pytest.mark.parametrize("seed", range(3))
def test_balanced_model_is_same(dtype, decades, seed):
    original, balanced = ScaledNetwork(0, seed, dtype).build(), ScaledNetwork(decades, seed, dtype).build()
    for candidate in balanced, randomize_names(balanced, np.random.default_rng(seed)):
        check = bnfold.check(original, candidate)
        assert (check.verdict, check.reason, check.notes) == ("same", "", ())
        assert {site.method for site in check.runs[0].sites} == {"affine", "rescaled"}


@pytest.mark.parametrize("decades", [1e-6, 3e-6, 1e-5, 3e-5])
@pytest.mark.parametrize("seed", range(3))
def test_scales_near_tolerance_are_same(decades, seed):
    assert bnfold.check(ScaledNetwork(0, seed).build(), ScaledNetwork(decades, seed).build()).verdict == "same"


def test_error_in_any_balanced_layer_is_found():
    original, balanced = ScaledNetwork(0, 0).build(), ScaledNetwork(3, 0).build()
    for layer in (node for node in balanced.graph.node if node.op_type in ("Conv", "Gemm")):
        wrong = edit_weight(balanced, layer.input[1], make_one_percent_error(4))
        assert bnfold.check(original, wrong).verdict == "different"


@pytest.mark.parametrize("size", [1, 2, 6])
def test_small_weight_error_is_no_scale(size):
    model = build_model(lambda g: g.conv(g.Relu(g.conv(g.input((1, 4, size, size))))))
    wrong = edit_weight(model, model.graph.node[0].input[1], lambda values: np.add.at(values, (1, 2), 1e-4))
    assert bnfold.check(model, wrong).verdict == "different"


def test_scale_error_in_one_of_many_channels_is_localized():
    """The next layer does not undo the scale, but among 256 inputs its effect is below float16's tolerance."""

    def build(g):
        y = g.Relu(g.bn(g.conv(g.input((1, 8, 6, 6)), 1, 8, 256, bias=False), 256, out="feature"))
        return g.Tanh(g.conv(y, 1, 256, 64))

    model = build_model(build, dtype=np.float16)
    wrong = bnfold.fold(model).model
    for name in 2 * list(wrong.graph.node[0].input[1:]):
        wrong = edit_weight(wrong, name, make_one_percent_error(2))
    failures = [(site.tensor, site.channel) for site in bnfold.check(model, wrong).runs[0].sites if not site.ok]
    assert failures == [("feature", 2)]


@pytest.mark.parametrize(("consumer", "shift"), [("Relu", 0.0), ("MaxPool<kernel_shape = [2, 2]>", 3.0)])
@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize("is_forward", [False, True])
def test_zero_scale_moves_in_either_direction(consumer, shift, dtype, is_forward):
    early, late = f"s = Mul(c, k) t = Add(s, b) r = {consumer}(t)", f"p = {consumer}(c) s = Mul(p, k) r = Add(s, b)"
    variants = "|".join([early, late] if is_forward else [late, early])
    constants = {"w": draw(4, 4, 1, 1), "k": np.reshape([1, 0, 2, 1e-6], (4, 1, 1)), "b": np.array(shift)}
    constants = {name: array.astype("f2" if dtype == "float16" else "f4") for name, array in constants.items()}
    pair = ModelPair(IMAGE.replace("float", dtype), f"c = Conv(x, w) [[{variants}]] y = Conv(r, w)", **constants)
    assert pair.check().verdict == "same"


def test_channel_that_only_original_zeroes_must_be_ignored():
    factors = Choice(replace_elements(np.ones((4, 1, 1)), 1, 0), np.ones((4, 1, 1)))
    pair = ModelPair(IMAGE, "s = Mul(x, k) r = Relu(s) z = Conv(r, w)" + HIDE, k=factors, w=draw(4, 4, 1, 1))
    assert pair.check().verdict == "different"


def test_scale_may_vary_along_several_axes():
    pair = ModelPair(IMAGE, "[[s = Mul(x, k) y = Relu(s)|s = Relu(x) y = Mul(s, k)]]", k=1 + abs(draw(4, 1, 40)))
    assert pair.check().verdict == "same"


def test_scale_crosses_reduction_that_drops_axes():
    model = build_model(lambda g: g.bn(g.ReduceMax(g.conv(), to_int64(2, 3), keepdims=0)))
    assert [site.method for site in bnfold.fold(model).check.runs[0].sites] == ["rescaled", "affine"]
    assert bnfold.check(model, inject_weight_error(model)).verdict == "different"
