"""The worker's job for `compare`: run both models on every batch of the data, and apply the thresholds."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from onnx import TensorProto

from bnfold.accuracy.metrics import OutputAccumulator, remove_padding
from bnfold.accuracy.profiler import LayerProfiler, LayerProvider
from bnfold.accuracy_results import AccuracyReport, LayerAccuracy, OutputAccuracy
from bnfold.errors import ModelError, UnverifiedError, UsageError
from bnfold.input_options import DataItem
from bnfold.options import CheckConfig, CompareOptions
from bnfold.runtime.float32_fallback import collect_element_types
from bnfold.runtime.providers import CPU, ExecutionProvider, RunError
from bnfold.runtime.sessions import SessionFactory, retry_with_float32_fallback
from bnfold.storage.model import copy_proto
from bnfold.verify.inputs import signature
from bnfold.verify.inputs.loader import load_samples
from bnfold.verify.inputs.sample import Sample
from bnfold.verify.partition.model import IndexedModel

type DataSource = Sequence[DataItem] | Callable[[], list[DataItem]]  # a function returns [the next item], at last []

_MAX_BATCH_ELEMENTS = 2**19  # 3 images of 3x224x224
_MAX_THREADS = 8  # each holds one batch's activations
_MIN_UNEXPLAINED_DB = 6  # the gap between an output's SQNR and its layer's that gets a note
_LOSSLESS_DB = 80  # above it, SQNRs differ by float32 rounding alone


class _DeployedModel:
    """A session with onnxruntime's optimizations on. Only the reference runs in full precision."""

    def __init__(self, role: str, model: IndexedModel, config: CheckConfig) -> None:
        self.role, self.model = role, model
        self.provider = ExecutionProvider(config.providers[0], config.custom_ops, config.timeout, role == "reference")
        try:
            self.factory, self._session = retry_with_float32_fallback(self._open, SessionFactory(self.provider))
        except RunError as error:
            raise UnverifiedError(f"the {role} does not load on {self.provider.name}: {error}") from None
        self.provider.require_used(self._session)

    def run(self, sample: Sample) -> list[Any]:
        feed = {name: self.factory.cast_input(array) for name, array in sample.create_feed(self.model).items()}
        try:
            return [remove_padding(output, sample) for output in self.provider.run(self._session, feed)]
        except RunError as error:
            raise UnverifiedError(f"the {self.role} does not run on {self.provider.name}: {error}") from None

    def iter_notes(self) -> Iterator[str]:
        for name in sorted(map(TensorProto.DataType.Name, self.factory.as_float32)):
            yield f"the {self.role}'s {name.lower()} tensors ran as float32, for lack of a kernel"
        if self.provider.is_cpu and TensorProto.FLOAT16 in collect_element_types(self.model.unmodified_proto):
            yield f"the CPU passes float32 between the {self.role}'s float16 nodes: only --per-layer finds overflows"
        assignments = self.provider.get_node_assignments(self._session)
        if cpu_node_count := sum(node.provider == CPU for node in assignments):
            yield f"{cpu_node_count} of the {self.role}'s {len(assignments)} optimized nodes ran on the CPU"

    def _open(self, factory: SessionFactory) -> tuple[SessionFactory, Any]:
        return factory, factory.create_session(
            self.model.stored, copy_proto(self.model.unmodified_proto), optimized=True
        )


def compare(
    reference_path: str, candidate_path: str, config: CheckConfig, options: CompareOptions, data: DataSource,
    progress: Callable[[float], None],
) -> AccuracyReport:  # fmt: skip
    """Batches run concurrently and are accumulated in order, so the result does not depend on the thread count."""
    models = _load_models(reference_path, candidate_path, config.by_position)
    outputs, skipped_names = _create_accumulators(models[0])
    # The first pass reports invalid data before a long run. A stream can be read only once.
    total = 0 if callable(data) else sum(sample.example_count for sample in _iter_samples(models, data, options))
    thread_count = min(os.process_cpu_count() or 1, _MAX_THREADS) if config.cpu_only else 1
    sample_count, layer_sums, profiler = 0, np.zeros(()), None
    with ThreadPoolExecutor(thread_count) as executor:
        deployed = list(executor.map(_DeployedModel, ("reference", "candidate"), models, itertools.repeat(config)))
        if options.per_layer:  # on the CPU, where hundreds of sessions are cheap
            cpu = LayerProvider(CPU, config.custom_ops, config.timeout, exact=True)
            profiler = LayerProfiler(models, [SessionFactory(cpu, side.factory.as_float32) for side in deployed])

        @np.errstate(all="ignore")
        def run_batch(sample: Sample) -> tuple[Sample, list[Any], list[Any], Any]:
            expected, actual = (side.run(sample) for side in deployed)
            return sample, expected, actual, profiler.measure_batch(sample) if profiler else 0

        batches = executor.map(run_batch, _iter_samples(models, data, options), buffersize=2 * thread_count)
        for sample, expected, actual, batch_layer_sums in batches:
            for index, output in outputs.items():
                output.add_batch(expected[index], actual[index], sample.labels)
            accuracies = tuple(output.get_accuracy() for output in outputs.values())
            _validate_top1(accuracies, [expected[index].shape for index in outputs], sample, options)
            sample_count, layer_sums = sample_count + sample.example_count, layer_sums + batch_layer_sums
            progress(total and sample_count / total)
    if not sample_count:
        raise UsageError("data has no sample")
    layers = profiler.rank_layers(layer_sums) if profiler else ()
    notes = [f"output '{name}' is not a numeric tensor, and was not compared" for name in skipped_names]
    notes += [note for side in deployed for note in side.iter_notes()]
    if sample.labels is not None and all(output.top1_drop is None for output in accuracies):
        notes.append("the labels in the data were ignored, since they are not class indices of any output")
    notes += _iter_layer_notes(layers, accuracies, config)
    overflows = {layer.tensor for layer in layers if layer.sqnr_db == -np.inf}  # which the CPU's output may hide
    results = (output.apply_thresholds(options.thresholds, output.name in overflows) for output in accuracies)
    thresholds = tuple(itertools.chain.from_iterable(results))
    return AccuracyReport(accuracies, layers, thresholds, sample_count, deployed[1].provider.name, tuple(notes))


def _load_models(reference_path: str, candidate_path: str, by_position: bool) -> tuple[IndexedModel, IndexedModel]:
    """With equal names, pairing by position only adds that a static size may stand for a dynamic one."""
    models = IndexedModel(reference_path), IndexedModel(candidate_path)
    first, second = ([value.name for value in model.inputs + model.outputs] for model in models)
    if mismatch := signature.find_signature_mismatch(*models, by_position or first == second, allow_float_casts=True):
        raise ModelError(f"the models cannot be compared: {mismatch}")
    return models


def _create_accumulators(reference: IndexedModel) -> tuple[dict[int, OutputAccumulator], list[str]]:
    """Return an accumulator for each numeric output, by its index, and the names of the other outputs."""
    outputs, skipped_names = {}, []
    for index, info in enumerate(reference.unmodified_proto.graph.output):
        if info.type.tensor_type.elem_type in (TensorProto.UNDEFINED, TensorProto.STRING):
            skipped_names.append(info.name)
        else:
            outputs[index] = OutputAccumulator(info.name)
    if not outputs:
        raise UsageError(f"compare needs an output that is a numeric tensor, and none of {skipped_names} is")
    return outputs, skipped_names


def _iter_samples(models: Sequence[IndexedModel], data: DataSource, options: CompareOptions) -> Iterator[Sample]:
    infos, output_names = signature.merge_input_infos(*models), [value.name for value in models[0].outputs]
    items = itertools.chain.from_iterable(iter(data, [])) if callable(data) else data
    for sample in load_samples(items, infos, output_names, options.labels, _MAX_BATCH_ELEMENTS):
        if missing_names := [name for name in infos if name not in sample.inputs]:
            raise UsageError(f"compare needs data for every input, and there is none for '{missing_names[0]}'")
        yield sample


def _validate_top1(
    outputs: Sequence[OutputAccuracy], shapes: list[tuple[int, ...]], sample: Sample, options: CompareOptions
) -> None:
    """Raise UsageError unless some output has each requested metric, so that no threshold passes unapplied."""
    needs_labels = options.labels is not None or "max_top1_drop" in options.thresholds
    needs_classes = needs_labels or "min_top1_agreement" in options.thresholds
    described = signature.format_shapes({output.name: shape for output, shape in zip(outputs, shapes, strict=True)})
    if needs_classes and all(output.top1_agreement is None for output in outputs):
        raise UsageError(f"top-1 needs a floating-point output of shape [batch, classes], got {described}")
    if needs_labels and all(output.top1_drop is None for output in outputs):
        if sample.labels is None:
            raise UsageError("--max-top1-drop needs labels: pass --labels, or data that includes them")
        raise UsageError(
            f"labels must give each row of {described} a class index from 0, or a one-hot row; got shape "
            f"{list(sample.labels.shape)} with the values {np.array2string(np.unique(sample.labels), threshold=6)}"
        )


def _iter_layer_notes(
    layers: Sequence[LayerAccuracy], outputs: Sequence[OutputAccuracy], config: CheckConfig
) -> Iterator[str]:
    if layers and not config.cpu_only:
        yield f"the layers were measured on {CPU}"
    cumulative = {layer.tensor: min(layer.sqnr_db, _LOSSLESS_DB) for layer in layers}
    for output in outputs:
        if not output.non_finite_count and output.sqnr_db < cumulative.get(output.name, -np.inf) - _MIN_UNEXPLAINED_DB:
            yield f"no layer explains the error of '{output.name}': onnxruntime's optimizations or kernels cause it"
