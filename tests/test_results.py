"""Results and errors as a pipeline handles them: pickled, logged, and shown in a notebook."""

import inspect
import json
import pickle
import subprocess
import sys

import onnx
import pytest

import bnfold
from bnfold.options import CheckOptions
from tests.builder import SAMPLE_DIRECTORY, build_model, build_wide_model
from tests.outputs import UNSAFE_NAME, HtmlPage

pytestmark = pytest.mark.usefixtures("work_directory")


def catch_error(function, *arguments, **keywords):
    with pytest.raises(bnfold.BnfoldError) as caught:
        function(*arguments, **keywords)
    return caught.value


def build_model_with_unsafe_name():
    return build_model(lambda g: g.Tanh(g.bn(g.add_opaque_input(), name=UNSAFE_NAME)))


OUTCOMES = {
    "fold": lambda: bnfold.fold("repvgg.onnx", "out.onnx"),
    "inspect": lambda: bnfold.inspect(build_model_with_unsafe_name()),
    "same": lambda: bnfold.check("yolo.onnx", "yolo.onnx"),
    "different": lambda: bnfold.check("yolo.onnx", "wrong.onnx"),
    "unverified": lambda: bnfold.check("yolo.onnx", "yolo.onnx", providers="abacus"),
    "bench": lambda: bnfold.bench("yolo.onnx", "wrong.onnx", seconds=0.01),
    "ModelError": lambda: catch_error(bnfold.fold, "missing.onnx"),
    "UnfoldedError": lambda: catch_error(bnfold.fold, build_model_with_unsafe_name(), require_all=True),
    "MismatchError": lambda: catch_error(bnfold.assert_equivalent, "yolo.onnx", "wrong.onnx"),
    "UnverifiedError": lambda: catch_error(bnfold.fold, "yolo.onnx", providers="abacus"),
    "InternalError": lambda: bnfold.InternalError.from_exception(TypeError("ours")),
}


@pytest.mark.parametrize("name", OUTCOMES)
def test_outcome_supports_pickle_json_repr_and_html(name):
    outcome = OUTCOMES[name]()
    copy = pickle.loads(pickle.dumps(outcome))
    assert type(copy) is type(outcome)
    assert json.loads(json.dumps(copy.to_dict(), allow_nan=False)) == outcome.to_dict()
    assert len(repr(outcome)) < 400
    assert repr(outcome).isprintable()
    assert HtmlPage(outcome._repr_html_()).texts


def test_to_dict_matches_json_output(cli):
    document = json.loads(cli("fold", "tabnet.onnx", "-o", "out.onnx", "--json").stdout)
    assert bnfold.fold("tabnet.onnx", "out.onnx").to_dict().items() <= document.items()


def test_pickled_result_builds_model_in_another_process(work_directory):
    model = build_wide_model()
    onnx.save(build_wide_model(), "external.onnx", save_as_external_data=True, location="w.bin")
    onnx.save(model, "same.onnx")
    results = [
        bnfold.fold("external.onnx", verify=False),
        bnfold.fold("same.onnx", "same.onnx", verify=False),
        bnfold.fold(model, "out.onnx", verify=False),
        bnfold.fold(model, verify=False),
        bnfold.inspect(model),
        bnfold.inspect(model.SerializeToString()),
    ]
    assert max(len(pickle.dumps(result)) for result in results[:3]) < model.ByteSize() / 10
    script = "import pickle, sys; pickle.dump([r.model for r in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)"
    process = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(results),
        capture_output=True,
        cwd=SAMPLE_DIRECTORY.parent,
        check=True,
    )
    assert pickle.loads(process.stdout) == [results[0].model] * len(results)


def test_pickled_result_rejects_modified_file(work_directory):
    pickled = pickle.dumps(bnfold.inspect("yolo.onnx"))
    (work_directory / "wrong.onnx").replace("yolo.onnx")
    assert isinstance(catch_error(getattr, pickle.loads(pickled), "model"), bnfold.ModelError)
    (work_directory / "yolo.onnx").unlink()
    assert isinstance(catch_error(getattr, pickle.loads(pickled), "model"), bnfold.ModelError)


def test_unchanged_model_is_same_without_run():
    model = build_model(lambda g: g.conv())
    check = bnfold.fold(model, seed=1, rtol=0.1).check
    assert (check.verdict, check.runs) == ("same", ())
    assert check.reason
    assert bnfold.fold(model, verify=False).check is None


def test_unchanged_model_runs_on_explicit_inputs():
    model = build_model(lambda g: g.conv())
    assert bnfold.fold(model, samples=2).check.runs
    assert isinstance(catch_error(bnfold.fold, model, providers="abacus"), bnfold.UnverifiedError)
    assert isinstance(catch_error(bnfold.fold, model, data="missing.npz"), bnfold.UsageError)
    assert isinstance(catch_error(bnfold.fold, model, shapes={"mistyped": 3}), bnfold.UsageError)


@pytest.mark.parametrize("keywords", [{"balance": "some"}, {"leftovers": "drop"}, {"output": "directory/"}, {"sed": 1}])
def test_fold_rejects_invalid_keyword(keywords):
    assert isinstance(catch_error(bnfold.fold, "yolo.onnx", **keywords), bnfold.UsageError)


@pytest.mark.parametrize(
    "function", [bnfold.fold, bnfold.inspect, bnfold.check, bnfold.assert_equivalent, bnfold.bench]
)
def test_docstring_explains_each_keyword(function):
    names = set(inspect.signature(function).parameters)
    if function in (bnfold.fold, bnfold.check):
        names = names - {"run_options"} | set(CheckOptions.__annotations__)
    assert not [name for name in names if f"{name}: " not in function.__doc__]
