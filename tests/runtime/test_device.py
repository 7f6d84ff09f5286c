"""The commands, end to end, on a provider other than the CPU. `make test-webgpu` runs these without a GPU."""

import numpy as np
import pytest
from onnx import TensorProto

import bnfold
from bnfold.runtime import worker_client
from bnfold.runtime.providers import CPU, ExecutionProvider
from tests.builder import SAMPLE_DIRECTORY, build_model, build_wide_model
from tests.error_injection import inject_weight_error
from tests.runtime.devices import PROVIDER, requires_device, requires_webgpu
from tests.verify.mutants import MUTANTS_PER_NETWORK, MutationCase

pytestmark = requires_device


@pytest.fixture(scope="module", autouse=True)
def reuse_worker():
    """Keep one worker for the module, so that the device is initialized and each kernel is compiled only once."""
    acquire_worker = worker_client.acquire_worker
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(worker_client, "acquire_worker", lambda job_module, _: acquire_worker(job_module, True))
        yield
    worker_client.stop_idle_worker()


@pytest.fixture(scope="module")
def provider_name():
    return ExecutionProvider(PROVIDER, [], 60, exact=True).name


@pytest.mark.parametrize("name", ["yolo", "repvgg", "tabnet"])
def test_fold_verifies_sample_on_device(name, provider_name):
    check = bnfold.fold(SAMPLE_DIRECTORY / f"{name}.onnx", providers=["cpu", PROVIDER]).check
    assert [run.provider for run in check.runs] == [CPU, provider_name]
    assert all(run.sites for run in check.runs)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_check_on_device_accepts_fold_and_detects_weight_error(dtype):
    zeros = np.zeros(4, dtype)
    model = build_model(lambda g: g.bn(g.conv(bias=False), beta=zeros, mean=zeros), dtype=dtype)
    assert bnfold.fold(model, providers=PROVIDER).check.verdict == "same"
    assert bnfold.check(model, inject_weight_error(model), providers=PROVIDER).verdict == "different"


@requires_webgpu
def test_check_is_unverified_when_changed_node_runs_on_cpu():
    """WebGPU runs the float32 Relu, but has no float64 kernel for the Gemm."""

    def add_nodes(g):
        x = g.Cast(g.Relu(g.input((2, 4), np.float32)), to=TensorProto.DOUBLE)
        return g.bn(g.Gemm(x, g.signed(4, 4)))

    model = build_model(add_nodes, dtype=np.float64)
    folded = bnfold.fold(model).model
    assert bnfold.check(model, model, providers=PROVIDER).verdict == "same"
    assert bnfold.check(model, folded, providers=PROVIDER).verdict == "unverified"


@pytest.mark.parametrize("seed", range(7))
def test_check_on_device_passes_no_harmful_mutant(seed):
    case = MutationCase(seed)
    assert bnfold.check(case.original, case.apply_naming(case.folded), providers=PROVIDER).verdict != "different"
    for mutant in map(case.create_mutant, range(MUTANTS_PER_NETWORK)):
        if mutant.is_harmful:
            check = bnfold.check(case.original, mutant.model, providers=PROVIDER, **mutant.check_options)
            assert check.verdict != "same", mutant.description


def test_bench_runs_on_device(provider_name):
    (timing,) = bnfold.bench(build_wide_model(), build_wide_model(), providers=PROVIDER, seconds=0.1).timings
    assert timing.provider == provider_name
    assert timing.on_cpu == ((), ())


def test_compare_on_device_measures_same_error_as_cpu(provider_name):
    folded = bnfold.fold(build_wide_model(), verify=False).model
    damaged = inject_weight_error(build_wide_model(), layer=3, channel=slice(None))
    data = np.random.default_rng(0).normal(size=(4, 32, 6, 6)).astype(np.float32)
    report, cpu_report = (bnfold.compare(folded, damaged, data=data, providers=name) for name in (PROVIDER, "cpu"))
    assert report.provider == provider_name
    assert report.outputs[0].sqnr_db == pytest.approx(
        cpu_report.outputs[0].sqnr_db, abs=1
    )  # the candidate can use TF32
    assert 35 < report.outputs[0].sqnr_db < 55  # a 1% weight error is about 40 dB
