"""The interface between the passes and the pass manager."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

from bnfold.ir.graph import Node
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.patch import Patch
from bnfold.rewrite.rejection import RewriteRejection


class Match[Subject](NamedTuple):
    """A candidate for a rewrite."""

    subject: Subject  # the argument of `plan_patch`
    nodes: tuple[Node, ...]  # they identify the match across iterations
    reported_ops: Mapping[Node, str] = {}  # the nodes for which a rejection is reported, with the `op` to report


class RewritePass[Subject](Protocol):
    """A pass reads the graph and never modifies it."""

    def find_matches(self, context: RewriteContext) -> Iterator[Match[Subject]]:
        """Yield the candidates lazily: the patch of each is applied before the next one is requested."""

    def plan_patch(self, context: RewriteContext, subject: Subject, /) -> Patch:
        """Return the patch for the subject of a match, or raise a RewriteRejection."""


class RejectedMatch(NamedTuple):
    """`plan` raised `rejection`. The diagnostics may call it again with a modified context."""

    reported_ops: Mapping[Node, str]
    rejection: RewriteRejection
    plan: Callable[[RewriteContext], object]
