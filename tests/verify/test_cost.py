"""The cost of a check, counted in sessions, runs and elements."""

import numpy as np
import onnx
import pytest

import bnfold
from bnfold.runtime.providers import ExecutionProvider
from bnfold.verify.site.cropping import Crop, ReceptiveField
from tests import long_graphs
from tests.builder import build_model, to_int64


@pytest.fixture
def record_calls(check_in_process, monkeypatch):
    """Return a function that checks a model's fold, and measures the arguments of each call of a provider method."""

    def record(model, method, measure, **config):
        measurements, real_method = [], getattr(ExecutionProvider, method)

        def wrapper(provider, *arguments):
            measurements.append(measure(*arguments))
            return real_method(provider, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(ExecutionProvider, method, wrapper)
            assert check_in_process(model, bnfold.inspect(model).model, **config).ok
        return measurements

    return record


def build_chain(count):
    def build(g):
        x = g.input((1, 4, 8, 8))
        for _ in range(count):
            x = g.Tanh(g.bn(g.conv(x, 3)))
        return x

    return build_model(build)


def measure_largest_input(session, feed):
    return max(map(np.size, feed.values()))


@pytest.mark.parametrize("graph", ["pairs", "stream", "heads", "concat"])
def test_loaded_node_count_is_linear(graph, record_calls):
    def count_nodes(serialized, options):
        return len(onnx.ModelProto.FromString(serialized).graph.node)

    few, many = (sum(record_calls(long_graphs.GRAPHS[graph](n), "create_session", count_nodes)) for n in (20, 80))
    assert many < 4.5 * few


def test_equal_layers_share_one_session(record_calls):
    few, many = (len(record_calls(build_chain(count), "create_session", lambda *_: 1)) for count in (5, 50))
    assert few == many


LARGE_REGIONS = {
    "Conv": lambda g, x: g.bn(g.conv(x, 3)),
    "ConvTranspose": lambda g, x: g.bn(g.ConvTranspose(x, g.signed(4, 4, 2, 2), strides=[2, 2])),
    "MatMul": lambda g,
        x: g.bn(g.Transpose(g.MatMul(g.Transpose(x, perm=[0, 2, 3, 1]), g.signed(4, 4)), perm=[0, 3, 1, 2])),
    "Split": lambda g, x: g.conv(g.Split(g.bn(x), axis=1, num_outputs=2, outputs=2)[0], c=2),
    "Resize": lambda g, x: g.bn(g.conv(g.Resize(x, "", np.float32([1, 1, 2, 2])))),
    "Reshape": lambda g, x: g.Reshape(g.bn(g.conv(x)), to_int64(0, -1)),
    "mean": lambda g, x: g.conv(g.GlobalAveragePool(g.bn(x))),
}  # fmt: skip


@pytest.mark.parametrize("name", LARGE_REGIONS)
def test_only_whole_models_run_at_full_size(name, record_calls):
    model = build_model(lambda g: LARGE_REGIONS[name](g, g.add_opaque_input((2, 4, 100, 100))))
    assert sum(size > 1000 for size in record_calls(model, "run", measure_largest_input)) == 2


def test_uncropped_region_is_probed_on_small_batch(record_calls):
    model = build_model(lambda g: g.bn(g.Reshape(g.conv(g.input(("n", 4, 5, 5), name="x")), to_int64(0, 4, -1))))
    sizes = record_calls(model, "run", measure_largest_input, shapes=[{"x": (50, 4, 5, 5)}])
    assert sum(size > 2 * 100 for size in sizes) == 2


def test_further_samples_run_only_end_to_end(record_calls):
    one, five = (len(record_calls(build_chain(3), "run", lambda *_: 1, samples=count)) for count in (1, 5))
    assert five == one + 2 * 4


def test_tensor_with_two_nonlinear_consumers_is_probed_once(record_calls):
    def count_runs(activation):
        return len(record_calls(build_model(lambda g: activation(g, g.bn(g.conv()))), "run", lambda *_: 1))

    assert count_runs(lambda g, x: g.Mul(x, g.Sigmoid(x))) == count_runs(lambda g, x: g.Sigmoid(x))


@pytest.mark.parametrize(("image_size", "batch_size"), [(8, 64), (512, 2)])
def test_crop_grows_batch_of_small_inputs_only(image_size, batch_size):
    field = ReceptiveField(stride=1024, extent=1024)  # too large for any cropping
    crop = Crop(pointwise={-4}, windowed={-2, -1}, output_labels=(-4, None, -2, -1), field=field)
    (probe,) = crop.apply({"x": np.zeros((1, 4, image_size, image_size), np.float32)}, 64, {}).values()
    assert probe.shape == (batch_size, 4, image_size, image_size)
