"""The cases that the package must refuse. It may refuse no other."""

from itertools import permutations

from tests.reference.cases import RECORDING
from tests.support import supports


def expected_refusals(case):
    """For each rule that the case breaks, a pattern for the error's message."""
    rules = [*_combiners(case), *_example_norms(case), *_attached(case)]
    return [pattern for is_broken, pattern in rules if is_broken]


def _combiners(case):
    sites = [hook.at[0] for hook in case.combiners if hook.at]
    at_weights = len(sites) < len(case.combiners)
    yield any(site in case.below(site) for site in sites), "combined already"
    yield (
        any(lower in case.below(upper) for lower, upper in permutations(sites, 2)),
        "combined already",
    )
    yield at_weights and len(case.combiners) > 1, "combined them already"
    yield at_weights and case.driver in ("edited", "list"), "each loss's weight gradients"


def _example_norms(case):
    if case.has("example_norms"):
        yield "norm" in case.layers, "no gradients of their own"
        yield case.has("clip_norm"), "no gradients of their own"
        yield case.has("host_lambda") or case.combiners, "cannot be told apart"
        yield case.driver in RECORDING, "record"


def _attached(case):
    if case.driver.startswith("attached"):
        yield case.has("example_norms", "supply_labels") or case.combiners, "ExtGradModel"
        yield case.has("own_head"), "ExtGradModel"
        is_weighted = case.driver == "attached_fit" and case.has_sample_weights
        yield is_weighted and case.has("supply_rows"), "reads `ctx.sample_weight`"
        yield case.has("centre") and not supports("attached-state"), "on_update"
