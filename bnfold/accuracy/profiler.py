"""Measure the error of each layer, running both models one layer at a time.

Only the activations that later layers read are in memory. Each layer has a session of its own, so its output is really
rounded to float16: within one session, the CPU provider passes float32 between float16 nodes.
"""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from bnfold.accuracy.matching import Layer, match_layers
from bnfold.accuracy.metrics import compute_sqnr_db, measure_error, remove_padding
from bnfold.accuracy_results import LayerAccuracy
from bnfold.errors import UnverifiedError
from bnfold.ir.graph import Value
from bnfold.ir.tensors import FLOAT_DTYPES, Array
from bnfold.runtime.providers import ExecutionProvider
from bnfold.runtime.sessions import SessionFactory
from bnfold.runtime.subgraph_runner import Feed, NodeError, SubgraphRunner
from bnfold.verify.inputs.sample import Sample
from bnfold.verify.partition.model import IndexedModel

_REFERENCE, _CANDIDATE = 0, 1


class LayerProvider(ExecutionProvider):
    """The provider of the layers' sessions, which dequantize their weights once and not in every run."""

    def create_session_options(self) -> Any:
        options = super().create_session_options()
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        return options


class LayerProfiler:
    """Runs the layers of `models`, the reference and the candidate, each on its one of `factories`."""

    def __init__(self, models: Sequence[IndexedModel], factories: Sequence[SessionFactory]) -> None:
        self._models, self._factories, self._layers = models, factories, match_layers(*models)
        self._runners: dict[Value, SubgraphRunner] = {}
        self._lock = threading.Lock()
        self._last_uses = {value: layer for layer in self._layers for value in layer.list_values()}

    def measure_batch(self, sample: Sample) -> Array:
        """Return each layer's signal, cumulative noise, local noise and non-finite count. Any thread may call this.

        The count is NaN for a layer whose output is not a floating-point tensor.
        """
        activations: dict[Value, Any] = {}
        for model in self._models:
            activations.update(zip(model.inputs, sample.create_feed(model).values(), strict=True))
        sums = np.full((len(self._layers), 4), np.nan)
        for row, layer in zip(sums, self._layers, strict=True):
            values = [output.value for output in layer.outputs]
            (expected,) = self._run(_REFERENCE, [layer.tensor], {v: activations[v] for v in layer.reference_inputs})
            actual = self._run(_CANDIDATE, values, {entry.value: activations[entry.value] for entry in layer.inputs})
            activations.update(zip([layer.tensor, *values], [expected, *actual], strict=True))
            if _is_float(expected):
                cumulative, local = (
                    measure_error(remove_padding(a, sample), remove_padding(layer.outputs[-1].dequantize(b), sample))
                    for a, b in ((expected, actual[-1]), self._run_in_isolation(layer, activations))
                )
                row[:] = *cumulative[:2], *local[1:]
            for value in layer.list_values():
                if self._last_uses[value] is layer:
                    activations.pop(value, None)
        return sums

    def rank_layers(self, sums: Array) -> tuple[LayerAccuracy, ...]:
        """`sums` is the total of `measure_batch`. Of layers with equal errors, such as overflows, the first leads."""
        names = {node.name for node in self._models[_REFERENCE].unmodified_proto.graph.node} - {""}
        results: list[LayerAccuracy] = []
        for layer, (signal, noise, local_noise, non_finite_count) in zip(self._layers, sums.tolist(), strict=True):
            if not np.isnan(non_finite_count):
                # Unless its consumers are excluded too, a converter still rounds the tensor.
                nodes = dict.fromkeys([*layer.nodes, *(node for node, _ in layer.tensor.uses)])
                listed = tuple(node.proto.name for node in nodes if node.depends_on_data and node.proto.name in names)
                metrics = compute_sqnr_db(signal, local_noise), compute_sqnr_db(signal, noise), int(non_finite_count)
                results.append(LayerAccuracy(layer.tensor.name, listed, *metrics, len(results)))
        return tuple(sorted(results, key=lambda result: result.local_sqnr_db))

    def _run_in_isolation(self, layer: Layer, activations: Feed) -> tuple[Array, Array]:
        """Return the output of `layer` in the reference and in the candidate, on the reference's activations.

        The error of quantizing an input belongs to the layer that computes it. So if this layer takes integers, or
        reuses the scale of its input as MaxPool does, both models get that input after quantization.
        """
        feed, rounded = {}, {}
        for entry in layer.inputs:
            array, example = activations[entry.tensor], activations[entry.value]
            if entry.scale and _is_float(array) and (entry.scale is layer.outputs[-1].scale or not _is_float(example)):
                levels = entry.quantize(array)
                rounded[entry.tensor] = entry.dequantize(levels).astype(array.dtype, copy=False)
                array = rounded[entry.tensor] if _is_float(example) else levels
            feed[entry.value] = array.astype(example.dtype, copy=False) if _is_float(example) else array
        expected = activations[layer.tensor]
        if rounded:
            reference_feed = {value: rounded.get(value, activations[value]) for value in layer.reference_inputs}
            (expected,) = self._run(_REFERENCE, [layer.tensor], reference_feed)
        return expected, self._run(_CANDIDATE, [output.value for output in layer.outputs], feed)[-1]

    def _run(self, side: int, outputs: list[Value], feed: Feed) -> list[Any]:
        """The session for `outputs` is created on first use, for the dtypes of `feed`."""
        try:
            if outputs[0] not in self._runners:
                with self._lock:
                    self._runners[outputs[0]] = self._runners.get(outputs[0]) or SubgraphRunner(
                        self._factories[side], self._models[side].graph, outputs, feed, True, single_threaded=True
                    )
            return self._runners[outputs[0]].run(feed)
        except NodeError as error:
            hint = "tensors of equal names must correspond in the two models"
            raise UnverifiedError(f"--per-layer cannot run the layer of {outputs[0]} ({hint}): {error}") from None


def _is_float(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype in FLOAT_DTYPES
