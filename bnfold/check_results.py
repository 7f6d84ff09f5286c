"""The records that the equivalence check returns."""

from typing import Any, Literal, NamedTuple

from bnfold.display import render_html, to_json_value
from bnfold.errors import BnfoldError, MismatchError, UnverifiedError

Verdict = Literal["same", "different", "unverified"]
InputShapes = tuple[tuple[str, tuple[int, ...]], ...]  # each input's name and shape
InputSource = Literal["", "supplied", "random", "mixed"]
MismatchKind = Literal["", "values", "non-finite", "shape", "dtype", "attribute"]


class Comparison(NamedTuple):
    """One tensor in both models. `error` and `tolerance` are fractions of the range of its worst channel."""

    tensor: str
    channel: int | None
    error: float
    tolerance: float
    difference: float
    ok: bool
    remark: str = ""  # how they differ, if no distance can say it
    method: str = ""  # at a site: affine, rescaled, sampled or deployed; "expected" for an output that came with data
    allowance: str = ""  # why the tolerance is wider than its type's, if it is
    # The remaining fields describe a failure.
    mismatch: MismatchKind = ""
    probe: str = ""  # what differs at a site, such as "constant term" or "linear part"
    original_nodes: tuple[str, ...] = ()  # of the site's region
    candidate_nodes: tuple[str, ...] = ()
    attribute_differences: tuple[str, ...] = ()


class Run(NamedTuple):
    """The comparisons on one provider, each at its worst over the samples."""

    provider: str
    sites: tuple[Comparison, ...]
    outputs: tuple[Comparison, ...]
    identical: int = 0  # sites that needed no run, since nothing before them differs
    skipped: int = 0  # sites after the first failure that were not checked


class Check(NamedTuple):
    """A verdict, and all that it rests on."""

    verdict: Verdict
    reason: str = ""
    runs: tuple[Run, ...] = ()
    inputs: InputShapes = ()  # of the first sample
    samples: int = 0
    notes: tuple[str, ...] = ()
    shapes: tuple[InputShapes, ...] = ()  # all that were run
    input_source: InputSource = ""
    conversion: str = ""  # if the check fails: how the second model lost precision, such as "is quantized"

    @property
    def ok(self) -> bool:
        return self.verdict == "same"

    def __bool__(self) -> bool:
        return self.ok

    def to_error(self, result: object) -> BnfoldError | None:
        """Return the exception for this verdict, holding `result`, or None for "same"."""
        if self.verdict == "different":
            return MismatchError(f"the models differ: {self.reason}", result)
        return None if self.ok else UnverifiedError(f"could not be verified: {self.reason}", result)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `json.dumps` takes, as `--json` prints it."""
        shapes = {"inputs": dict(self.inputs), "shapes": list(map(dict, self.shapes))}
        return dict(to_json_value({"ok": self.ok, **self._asdict(), **shapes}))

    def __repr__(self) -> str:
        if self.reason:
            return f"<bnfold.Check: {self.verdict}: {self.reason!r}>"
        return f"<bnfold.Check: {self.verdict} on {', '.join(run.provider for run in self.runs)}>"

    def _repr_html_(self) -> str | None:
        return render_html(self)
