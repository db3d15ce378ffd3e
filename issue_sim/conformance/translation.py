"""The kit's plans in the spec's terms: ordinals and nanoseconds."""

from collections.abc import Sequence

from issue_sim.conformance.reference.plans import OpPlan, RatePlan
from issue_spec.limits import NS_PER_SECOND, PLAIN, RateLimit, RetryPolicy, Terms
from issue_spec.machine import Graph, canonical_order


def rate_limits(rates: Sequence[RatePlan]) -> tuple[RateLimit, ...]:
    return tuple(RateLimit(rate.limit, rate.per * NS_PER_SECOND, rate.unit) for rate in rates)


def graph_of(listed: Sequence[OpPlan]) -> tuple[list[OpPlan], Graph]:
    """The plans by ordinal, and their graph."""
    by_label = {plan.label: plan for plan in listed}
    plans, deps = canonical_order(
        listed, lambda plan: [by_label[dep] for dep in plan.deps], lambda plan: plan.label
    )
    return plans, Graph(deps, [_terms(plan) for plan in plans])


def _terms(plan: OpPlan) -> Terms:
    terms = Terms(
        plan.priority,
        plan.slots,
        plan.spend is not None,
        None if plan.timeout is None else plan.timeout * NS_PER_SECOND,
        RetryPolicy(plan.attempts, plan.backoff * NS_PER_SECOND) if plan.attempts > 1 else None,
        plan.fan_out,
    )
    return PLAIN if terms == PLAIN else terms
