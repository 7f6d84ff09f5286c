"""The records that `fold`, `inspect` and `bench` return."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from bnfold.check_results import Check, InputShapes
from bnfold.display import render_html, to_json_value

if TYPE_CHECKING:
    from onnx import ModelProto

FoldMethod = Literal["backward", "forward", "split", "merged", "identity", "constant"]
type ModelLoader = Callable[[], ModelProto]


class Folded(NamedTuple):
    """A BatchNorm that was removed. If it was decomposed into arithmetic nodes, `op` lists them, as in "Mul+Add"."""

    node: str
    op: str
    how: FoldMethod
    into: tuple[str, ...]


class Kept(NamedTuple):
    """A node that was not rewritten. `code` is stable across releases, and `reason` is not."""

    node: str
    op: str
    code: str
    reason: str


class Respelled(NamedTuple):
    """A BatchNorm that could not be folded, and that `leftovers` replaced with other operators."""

    node: str
    spelling: Literal["conv", "mul-add"]
    code: str
    reason: str


class Merged(NamedTuple):
    """Parallel `branches` that were merged into the layer `into`."""

    into: str
    branches: tuple[str, ...]


class Balanced(NamedTuple):
    """A layer whose weights changed, with the ratio of its maximum to its median channel range before and after."""

    layer: str
    before: float
    after: float


class Latency(NamedTuple):
    """The median and the quartiles of the duration of one inference, in seconds."""

    median: float
    low: float
    high: float


class Timing(NamedTuple):
    """Both models on one provider and input shape. `speed_up` is the median ratio over `pairs` alternating runs."""

    provider: str
    original: Latency
    folded: Latency
    speed_up: float
    speed_up_interval: tuple[float, float]
    within_noise: bool
    pairs: int
    inputs: InputShapes = ()
    on_cpu: tuple[tuple[str, ...], tuple[str, ...]] = (), ()  # each model's nodes that were assigned to the CPU


class Bench(NamedTuple):
    """The measurements of `bench`."""

    timings: tuple[Timing, ...]
    inputs: InputShapes

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable data that `--json` prints."""
        timings = [{**timing._asdict(), "inputs": dict(timing.inputs)} for timing in self.timings]
        return {"timings": to_json_value(timings), "inputs": to_json_value(dict(self.inputs))}

    def __repr__(self) -> str:
        ratios = ", ".join(f"{timing.speed_up:.2f}x as fast on {timing.provider}" for timing in self.timings)
        return f"<bnfold.Bench: {ratios}>"

    def _repr_html_(self) -> str | None:
        return render_html(self)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Changes:
    """The rewriter's part of a `Result`, which documents the fields."""

    folded: list[Folded]
    kept: list[Kept]
    respelled: list[Respelled]
    merged: list[Merged]
    remarks: list[str]
    per_example: list[Kept]
    balanced: list[Balanced]
    absorbed: list[Folded]
    unmerged: list[Kept]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result(Changes):
    """What `fold` did, or what `inspect` found that it would do.

    Attributes:
        folded: The BatchNorms that were removed.
        kept: The BatchNorms that remain, each with its reason.
        respelled: The BatchNorms that `leftovers` replaced with other operators.
        absorbed: Other constant scales and shifts that were folded.
        merged: The sets of parallel branches that became one layer.
        unmerged: The sums whose branches could not be merged, each with its reason.
        balanced: The layers whose channels were rescaled for int8.
        per_example: Layer, RMS, Group and Instance normalizations, which are never removed.
        remarks: Notes on the model as a whole.
        size_before: The size of the original model in bytes, including its data files.
        size_after: The size of the folded model in bytes, including its data file.
        check: The verdict, or None if no verification was requested.
        output: The path that was written, or None.
    """

    size_before: int
    size_after: int
    output: Path | None
    check: Check | None
    _load_model: ModelLoader

    @property
    def batch_norms(self) -> int:
        """The number of BatchNorms in the original model, including those decomposed into Mul and Add."""
        return len(self.folded) + len(self.kept) + len(self.respelled)

    @property
    def model(self) -> ModelProto:
        """The folded model, with all its weights in memory. It is built on first access."""
        return self._load_model()

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable data that `--json` prints: every attribute except `model`."""
        return {name: to_json_value(value) for name, value in vars(self).items() if not name.startswith("_")}

    def __repr__(self) -> str:
        verdict = "not checked" if self.check is None else self.check.verdict
        return f"<bnfold.Result: {len(self.folded)} folded, {len(self.kept)} kept, {verdict}>"

    def _repr_html_(self) -> str | None:
        return render_html(self)
