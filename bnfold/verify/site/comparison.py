"""`check_site`, the only function that can pass a site. There are four ways to pass:

    identical  Both sides are the same nodes with the same constants, on equal inputs. Nothing runs.
    affine     Both sides are affine, and their constant terms and linear parts agree.
    rescaled   They agree up to a scale or shift per channel, which the consumer passes on to the next region.
    sampled    A side is nonlinear, and the two agree on every probe of sampling.py.

tolerances.py defines "agree". Only the original's own rounding error and the user's tolerances widen it.
"""

import enum
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from bnfold.check_results import Comparison
from bnfold.verify.partition.matching import ValuePair
from bnfold.verify.partition.op_properties import Equivariance
from bnfold.verify.partition.plan import Site
from bnfold.verify.reference_values import ReferenceValues
from bnfold.verify.site.evaluation import Evaluation, get_softmax_axis, is_singular, is_threshold
from bnfold.verify.site.experiment import Experiment, Hypothesis, InconclusiveError
from bnfold.verify.site.relations import EQUAL, Correspondence
from bnfold.verify.site.runner import RegionRunError, SiteContext, TypeMismatchError


class Status(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    UNREACHED = "unreached"  # inconclusive on this sample only


class SiteResult(NamedTuple):
    site: Site
    status: Status
    strategy: str  # one of the four ways to pass, whatever the status
    comparison: Comparison | None = None
    correspondence: Correspondence = EQUAL
    reason: str = ""  # why it is inconclusive
    depends_on_sizes: bool = True  # whether inputs of other shapes could give another result
    is_guessed: bool = False  # its tensors may not be meant to correspond, so a failure is no counterexample

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

    def __str__(self) -> str:
        region, comparison = self.site.region, self.comparison
        numbers = comparison and (
            comparison.remark or f"error {comparison.error:.1e}, tolerance {comparison.tolerance:.1e}"
        )
        sizes = f"{len(region.original)} and {len(region.candidate)} nodes"
        details = ", ".join(filter(None, [self.strategy, sizes, numbers, self.reason]))
        return f"site {region.output.original}: {self.status.value} ({details})"


# Each outcome with the inputs whose ids are in its key. Other shapes, and other consumers, often repeat an experiment.
type SiteCache = dict[Hashable, tuple[SiteResult, object]]


def check_site(
    context: SiteContext, site: Site, inputs: Mapping[ValuePair, Correspondence], reference: ReferenceValues,
    cache: SiteCache, hypothesis: Hypothesis = Hypothesis.PER_CHANNEL,
) -> SiteResult:  # fmt: skip
    """Compare both sides of the region of `site`, given how its `inputs` correspond and their shapes in `reference`."""
    if site.is_identical and all(correspondence.is_equality for correspondence in inputs.values()):
        return SiteResult(site, Status.PASSED, "identical", depends_on_sizes=False)
    strategy = "affine" if context.is_affine(site.region) else "sampled"
    role: Hashable = site.equivariance, site.consumer
    if site.equivariance is Equivariance.NONE:
        role = get_softmax_axis(site), is_singular(site), is_threshold(site)
    try:
        experiment = Experiment(context, site.region, inputs, reference, hypothesis)
        if cached := cache.get((experiment.get_key(), role)):
            return cached[0]._replace(site=site)
        comparison, correspondence = Evaluation(site, experiment, experiment.run()).run()
    except InconclusiveError as error:
        return SiteResult(site, Status.INCONCLUSIVE, strategy, reason=str(error))
    except TypeMismatchError as error:
        return SiteResult(site, Status.FAILED, strategy, error.comparison._replace(method=strategy))
    except RegionRunError as error:
        if error.is_original:
            reason = f"the original does not run there ({error}); pass --shape or --data that it runs on"
            return SiteResult(site, Status.UNREACHED, strategy, reason=reason)
        return SiteResult(site, Status.INCONCLUSIVE, strategy, reason=f"the second model does not run there ({error})")
    if comparison.ok and experiment.limitation:
        return SiteResult(site, Status.INCONCLUSIVE, strategy, reason=experiment.limitation)
    strategy = "rescaled" if strategy == "affine" and correspondence.unscaled else strategy
    status, comparison = Status.PASSED if comparison.ok else Status.FAILED, comparison._replace(method=strategy)
    result = SiteResult(
        site, status, strategy, comparison, correspondence, depends_on_sizes=experiment.depends_on_sizes
    )
    cache[experiment.get_key(), role] = result, inputs
    return result
