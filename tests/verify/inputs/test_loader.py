"""The user's data: its forms, batching and labels."""

import itertools
import pickle
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import bnfold
from bnfold.input_options import DEFAULT_MAX_ITEMS, parse_labels, stream_data
from bnfold.verify.inputs.loader import load_samples
from tests.builder import build_model
from tests.verify.inputs.models import IMAGES, MASK, ONE_INPUT, TWO_INPUTS

ROWS = np.arange(20, dtype=np.float32).reshape(10, 2)
LABELS = np.arange(10)


class FakeTensor:
    """The part of torch.Tensor that bnfold uses. It cannot be pickled."""

    dtype = "torch.float32"

    def __init__(self, array):
        self.numpy = self.__array__ = lambda *arguments, **keywords: array
        self.detach = self.cpu = lambda: self


def iterate_samples(data, dims_by_name, labels=None, **options):
    infos = {name: helper.make_tensor_value_info(name, TensorProto.FLOAT, dims) for name, dims in dims_by_name.items()}
    return load_samples(stream_data(data), infos, [], parse_labels(labels), **options)


def test_fold_accepts_data_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.asfortranarray(IMAGES.astype(">f4")))
    np.save("m=.npy", MASK)
    np.savez("both.npz", m=MASK, x=IMAGES)
    np.savez("unnamed.npz", IMAGES)
    for set_index in range(2):
        (directory := tmp_path / "sets" / f"test_data_set_{set_index}").mkdir(parents=True)
        for index, array in enumerate([IMAGES, MASK]):
            onnx.save_tensor(numpy_helper.from_array(array), directory / f"input_{index}.pb")
    for model, data, sample_count in [
        (ONE_INPUT, "x.npy", 1),
        (ONE_INPUT, ["x.npy", tmp_path / "unnamed.npz"], 2),
        (TWO_INPUTS, "both.npz", 1),
        (TWO_INPUTS, ["x=x.npy", "m=m=.npy"] * 2, 2),
        (TWO_INPUTS, "sets", 2),
        (TWO_INPUTS, directory, 1),
    ]:
        check = bnfold.fold(model, data=data).check
        assert (dict(check.inputs)["x"], check.samples) == (IMAGES.shape, sample_count)


def test_fold_accepts_data_directories(tmp_path):
    for name, array in ("inputs/x", IMAGES), ("inputs/m", MASK), ("samples/1", IMAGES), ("samples/2", IMAGES):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, array)
    np.savez(tmp_path / "samples" / "3", x=IMAGES, labels=np.arange(3))
    assert bnfold.fold(TWO_INPUTS, data=tmp_path / "inputs").check.samples == 1
    assert bnfold.fold(ONE_INPUT, data=tmp_path / "samples").check.samples == 3
    assert bnfold.fold(ONE_INPUT, data=tmp_path / "samples", samples=2).check.samples == 2
    with pytest.raises(bnfold.UsageError):
        bnfold.fold(ONE_INPUT, data=tmp_path)


@pytest.mark.parametrize(
    ("model", "data", "sample_count"),
    [
        (ONE_INPUT, IMAGES, 1),
        (ONE_INPUT, FakeTensor(IMAGES), 1),
        (ONE_INPUT, [IMAGES, FakeTensor(IMAGES)], 2),
        (ONE_INPUT, [IMAGES, np.arange(3)], 1),
        (ONE_INPUT, iter([[FakeTensor(IMAGES), np.arange(3)]] * 4), 4),
        (ONE_INPUT, {"x": FakeTensor(IMAGES), "labels": [1, 2, 3], "paths": [object(), (1, 2)]}, 1),
        (TWO_INPUTS, (IMAGES, MASK), 1),
        (TWO_INPUTS, [IMAGES, MASK], 1),
        (TWO_INPUTS, [(IMAGES, MASK)] * 2, 2),
        (TWO_INPUTS, {"x": IMAGES}, 1),
        (TWO_INPUTS, (IMAGES,), 1),
    ],
)
def test_fold_accepts_data_in_memory(model, data, sample_count):
    check = bnfold.fold(model, data=data).check
    assert dict(check.inputs) == {"x": IMAGES.shape} | ({"m": MASK.shape} if model is TWO_INPUTS else {})
    assert check.samples == sample_count


@pytest.mark.parametrize(
    ("item_count", "samples", "sample_count", "note_count"),
    [(None, None, DEFAULT_MAX_ITEMS, 1), (DEFAULT_MAX_ITEMS, None, DEFAULT_MAX_ITEMS, 0), (None, 2, 2, 0)],
)
def test_check_notes_truncated_iterable(item_count, samples, sample_count, note_count):
    data = itertools.islice(itertools.repeat(IMAGES), item_count)
    check = bnfold.check(ONE_INPUT, ONE_INPUT, data=data, samples=samples)
    assert (check.samples, len(check.notes)) == (sample_count, note_count)


@pytest.mark.parametrize(("batch_size", "sample_count", "note_count"), [(1, 10, 0), (4, 3, 1)])
def test_check_splits_stacked_array(batch_size, sample_count, note_count):
    model = build_model(lambda g: g.bn(g.Gemm(g.input((batch_size, 2)), g.signed(2, 4))))
    check = bnfold.fold(model, data=ROWS).check
    assert (check.samples, len(check.notes)) == (sample_count, note_count)
    assert bnfold.bench(model, model, data=ROWS, seconds=0.01).inputs[0][1] == (batch_size, 2)


@pytest.mark.parametrize(
    ("dims", "max_elements", "example_counts"),
    [
        ([1, 2], 99, [1] * 10),
        ([4, 2], 99, [4, 4, 2]),
        ([10, 2], 1, [10]),
        (["n", 2], 99, [10]),
        (["n", 2], 8, [4, 4, 2]),
        (["n", 2], 1, [1] * 10),
        (None, 8, [4, 4, 2]),
    ],
)
def test_loader_splits_rows_with_their_labels(dims, max_elements, example_counts):
    samples = list(iterate_samples((ROWS, LABELS), {"x": dims}, max_batch_elements=max_elements))
    assert [sample.example_count for sample in samples] == example_counts
    np.testing.assert_array_equal(np.concatenate([s.inputs["x"][: s.example_count] for s in samples]), ROWS)
    np.testing.assert_array_equal(np.concatenate([sample.labels for sample in samples]), LABELS)


def test_loader_unstacks_extra_axis():
    samples = list(iterate_samples({"x": ROWS, "rate": ROWS[:, 0]}, {"x": [2], "rate": []}))
    assert [(s.inputs["x"].tolist(), s.inputs["rate"].item()) for s in samples] == [(r, r[0]) for r in ROWS.tolist()]


def test_loader_repeats_unstacked_inputs():
    data = {"x": ROWS, "mask": ROWS, "state": ROWS[:3], "rate": np.float32(8)}
    samples = iterate_samples(data, {"x": [5, 2], "mask": ["n", 2], "state": ["layers", 2], "rate": []})
    assert [sample.shapes for sample in samples] == [{"x": (5, 2), "mask": (5, 2), "state": (3, 2), "rate": ()}] * 2


def test_loader_keeps_dynamic_inputs_of_unequal_length_whole():
    (sample,) = iterate_samples((ROWS, ROWS[:3]), {"nodes": ["n", 2], "edges": ["e", 2]}, max_batch_elements=1)
    assert sample.shapes == {"nodes": (10, 2), "edges": (3, 2)}


def test_loader_pads_incomplete_last_item():
    _, last = iterate_samples(iter([ROWS[:8], ROWS[8:]]), {"x": [8, 2]})
    assert (last.shapes, last.padding) == ({"x": (8, 2)}, 6)


@pytest.mark.parametrize(
    ("data", "labels"),
    [
        ([(ROWS[:6], LABELS[:6]), [FakeTensor(ROWS[6:]), FakeTensor(LABELS[6:])]], None),
        ([[{"x": ROWS}, LABELS]], None),
        ({"x": ROWS, "target": LABELS}, None),
        ([ROWS[:6], ROWS[6:]], LABELS.tolist()),
        ((ROWS, 0 * LABELS), "labels.npy"),
        ("samples", "labels.npz"),
    ],
)
def test_loader_keeps_labels_aligned(data, labels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("labels.npy", LABELS)
    np.savez("labels.npz", names=["a"], labels=LABELS)
    (tmp_path / "samples").mkdir()
    for index, row in enumerate(ROWS):
        np.save(f"samples/image{index + 5}.npy", row[None])
    samples = iterate_samples(data, {"x": [1, 2]}, labels)
    assert [(sample.inputs["x"][0, 0] / 2, *sample.labels) for sample in samples] == [(n, n) for n in LABELS]


@pytest.mark.parametrize("labels", [LABELS[:9], np.arange(11), 3, [object()]])
def test_loader_rejects_mismatched_labels_before_first_batch(labels):
    with pytest.raises(bnfold.UsageError):
        next(iterate_samples(ROWS, {"x": [1, 2]}, labels))


def test_loader_reads_iterable_on_demand():
    counter = itertools.count()
    samples = iterate_samples((ROWS for _ in counter), {"x": ["n", 2]})
    assert len(list(itertools.islice(samples, 100))) == next(counter) == 100


def test_loader_reports_failing_iterable_as_usage_error():
    with pytest.raises(bnfold.UsageError) as error:
        list(iterate_samples((ROWS / (1 // count) for count in (1, 0)), {"x": ["n", 2]}))
    assert isinstance(error.value.__cause__, ZeroDivisionError)


def test_loader_reads_npy_file_one_batch_at_a_time(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((64, 2**14), np.float32))
    tracemalloc.start()
    types = {type(sample.inputs["x"]) for sample in iterate_samples(tmp_path / "x.npy", {"x": [1, 2**14]})}
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert types == {np.ndarray}
    assert peak_bytes < (tmp_path / "x.npy").stat().st_size / 4


@pytest.mark.parametrize(
    ("data", "dims_by_name"),
    [
        ({"images": ROWS}, {"x": ["n", 2]}),
        ({"x": ROWS, "mask": ROWS}, {"x": ["n", 2], "m": ["n", 2]}),
        (ROWS, {"x": ["n", 2], "m": ["n", 2]}),
        (ROWS[0], {"x": ["n", 2]}),
        (ROWS, {"x": [1, 3]}),
        (ROWS, {"x": [16, 2]}),
        (ROWS[:0], {"x": [1, 2]}),
        ((ROWS, ROWS[:4]), {"x": [1, 2], "m": [1, 2]}),
        (ROWS.astype(float), {"x": ["n", 2]}),
        ({"x": object()}, {"x": ["n", 2]}),
        ("missing.npy", {"x": ["n", 2]}),
        (7, {"x": ["n", 2]}),
    ],
)
def test_loader_rejects_invalid_data(data, dims_by_name):
    with pytest.raises(bnfold.UsageError):
        next(iterate_samples(data, dims_by_name))


@pytest.mark.parametrize("data", [[], iter(()), {"images": IMAGES}])
def test_fold_rejects_invalid_data(data):
    with pytest.raises(bnfold.UsageError):
        bnfold.fold(ONE_INPUT, data=data)


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_loader_never_unpickles(tmp_path):
    payload = TouchOnUnpickle(tmp_path / "unpickled")
    np.save(tmp_path / "a.npy", np.array([payload]))
    np.savez(tmp_path / "b.npz", x=np.array([payload]))
    (tmp_path / "c.pkl").write_bytes(pickle.dumps(payload))
    for name in "a.npy", "b.npz", "c.pkl":
        with pytest.raises(bnfold.UsageError):
            bnfold.fold(ONE_INPUT, data=tmp_path / name)
    assert not payload.path.exists()
