"""A function or a torch module as the original, and expected outputs that come with the data."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bnfold
from bnfold.verify.inputs.distributions import VARIED_DISTRIBUTIONS
from tests import oracle
from tests.builder import SAMPLE_DIRECTORY, add_conv_batch_norm, build_model, to_int64

TWO_OUTPUTS = build_model(
    lambda g: [g.Sub(g.input(("n", 4), name="a"), g.input(("n", 4), name="b")), g.ArgMax("a", axis=1)]
)
IDENTITY = build_model(lambda g: g.Identity(g.input((1, 3, 16, 16), name="x")))


def compute_nested_outputs(a, b):
    return {"difference": a - b, "rest": (None, [a.argmax(1)[:, None]])}


def test_function_inputs_and_outputs_pair_by_position():
    check = bnfold.assert_equivalent(compute_nested_outputs, TWO_OUTPUTS)
    assert [output.method for output in check.runs[0].outputs] == ["expected"] * 2
    assert len(check.notes) == 1
    assert bnfold.check(lambda b, a: compute_nested_outputs(a, b), TWO_OUTPUTS).verdict == "different"
    assert bnfold.check(np.subtract, TWO_OUTPUTS).verdict == "different"


@pytest.mark.parametrize("column_count", [-1, 4], ids=["other shape", "does not run"])
def test_function_check_finds_hard_coded_batch_size(column_count):
    model = build_model(lambda g: g.Reshape(g.input(("n", 4)), to_int64(3, column_count)))
    assert bnfold.check(lambda x: x, model).verdict == "different"
    assert bnfold.check(lambda x: x.reshape(3, 4), model).verdict == "same"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.minimum(x, 20),
        lambda x: x / np.sqrt(1 + 1e-6 / x.var()),
        lambda x: x + (abs(x.mean()) > 0.5 * x.std()),
        lambda x: x + (np.diff(x).std() < 0.5 * x.std()),
    ],
    ids=["high amplitude", "low amplitude", "offset", "smoothness"],
)
def test_function_check_finds_what_standard_normal_input_misses(function):
    assert bnfold.check(function, IDENTITY, samples=1).verdict == "same"
    assert bnfold.check(function, IDENTITY).verdict == "different"


@pytest.mark.parametrize(
    ("options", "sample_count"),
    [({}, len(VARIED_DISTRIBUTIONS)), ({"samples": 20}, 20), ({"data": np.ones((2, 3, 16, 16), np.float32)}, 2)],
)
def test_function_check_counts_samples(options, sample_count):
    assert bnfold.assert_equivalent(np.copy, IDENTITY, **options).samples == sample_count


def test_function_check_stays_within_input_range():
    assert bnfold.check(lambda x: np.clip(x, 0, 1), IDENTITY, input_ranges={"x": (0, 1)}).verdict == "same"


def validate_magnitude(x):
    if np.abs(x).max() > 6:
        raise ValueError
    return x


@pytest.mark.parametrize("function", [validate_magnitude, lambda x: np.where(np.abs(x) > 6, np.inf, x)])
def test_function_check_skips_samples_outside_domain(function):
    assert 1 < bnfold.assert_equivalent(function, IDENTITY).samples < len(VARIED_DISTRIBUTIONS)


def test_function_check_ignores_ties_of_saturated_values():
    def compute_last_argmax(x):
        scores = np.minimum(x, 6)
        return scores, 63 - scores[:, ::-1].argmax(1)

    model = build_model(lambda g: [scores := g.Min(g.input((4, 64)), 6.0), g.ArgMax(scores, axis=1, keepdims=0)])
    assert bnfold.assert_equivalent(compute_last_argmax, model).samples == len(VARIED_DISTRIBUTIONS)


def test_function_check_skips_ill_conditioned_samples():
    def compute_in_float64(x):
        return np.sin(x.astype(np.float64) ** 5 / 3).astype(np.float32)

    model = build_model(lambda g: g.Sin(g.Div(g.Pow(g.input((4, 64)), 5.0), 3.0)))
    assert 1 < bnfold.assert_equivalent(compute_in_float64, model).samples < len(VARIED_DISTRIBUTIONS)


def test_function_check_applies_user_tolerance_to_first_sample():
    def add_relative_error(x):
        return x * np.float32(1 + 1e-6)

    assert bnfold.check(add_relative_error, IDENTITY, rtol=0, atol=1e-5).verdict == "same"
    assert bnfold.check(add_relative_error, IDENTITY, rtol=0, atol=1e-7).verdict == "different"


def test_function_may_modify_its_input():
    assert bnfold.check(lambda x: np.negative(x, out=x), build_model(lambda g: g.Neg(g.input())))


@pytest.mark.parametrize("function", [lambda x: 1 / 0, lambda x: object()])
def test_failing_function_is_unverified(function):
    assert bnfold.check(function, IDENTITY).verdict == "unverified"


def test_function_without_finite_outputs_is_unverified():
    assert bnfold.check(lambda x: x * np.nan, build_model(lambda g: g.Mul(g.input(), np.nan))).verdict == "unverified"


def test_function_check_writes_reports(tmp_path):
    paths = {"html": tmp_path / "report.html", "junit": tmp_path / "report.xml"}
    bnfold.check(compute_nested_outputs, TWO_OUTPUTS, **paths)
    assert all(path.stat().st_size for path in paths.values())


def test_function_check_does_not_import_torch(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SAMPLE_DIRECTORY.parent))
    program = "import sys, bnfold; bnfold.check(abs, sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, SAMPLE_DIRECTORY / "yolo.onnx"], check=True)


def test_torch_module_runs_in_eval_mode():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(4, eps=1e-12), torch.nn.ReLU())
    model = build_model(lambda g: g.Relu(g.input(("n", 4))))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(6, 4), torch.zeros(6)), 2)
    assert bnfold.assert_equivalent(module, model, data=loader).samples == 3
    assert bnfold.check(module, model)
    assert bnfold.check(lambda x: torch.relu(x), model)
    assert bnfold.check(lambda x: x.max(x * 0), model, data=torch.randn(2, 4, requires_grad=True))
    assert module.training
    assert not module[0].running_mean.any()


def test_exported_program_module_is_accepted():
    torch = pytest.importorskip("torch")
    program = torch.export.export(torch.nn.ReLU(), (torch.zeros(2, 4),))
    assert bnfold.check(program.module(), build_model(lambda g: g.Relu(g.input((2, 4))))).verdict == "same"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "same"), (1.001, "different")])
def test_check_compares_outputs_of_test_data_set(factor, verdict, tmp_path):
    model = build_model(add_conv_batch_norm)
    feed = oracle.generate_inputs(model)
    expected = oracle.run_model(model, feed)[0] * np.float32(factor)
    for name, array in ("input_0", *feed.values()), ("output_0", expected):
        onnx.save_tensor(numpy_helper.from_array(array), tmp_path / f"{name}.pb")
    check = bnfold.check(model, bnfold.inspect(model).model, data=tmp_path)
    assert check.verdict == verdict
    assert [output.ok for output in check.runs[0].outputs if output.method == "expected"] == [factor == 1]
