"""The kit's plans in the spec's terms: ordinals and nanoseconds."""

from collections.abc import Sequence

from issue_sim.conformance.reference.plans import BatchPlan, OpPlan, RatePlan, UndoPlan, entries
from issue_spec.limits import (
    NS_PER_SECOND,
    PLAIN,
    BatchPolicy,
    RateLimit,
    RetryPolicy,
    Terms,
    UndoPolicy,
)
from issue_spec.machine import Graph, canonical_order


def nanoseconds(seconds: int | None) -> int | None:
    return None if seconds is None else seconds * NS_PER_SECOND


def rate_limits(rates: Sequence[RatePlan]) -> tuple[RateLimit, ...]:
    return tuple(
        RateLimit(rate.limit, rate.per * NS_PER_SECOND, rate.unit, rate.reserve) for rate in rates
    )


def undo_policy(plan: UndoPlan) -> UndoPolicy:
    return UndoPolicy(plan.parallel, _retry(plan), nanoseconds(plan.timeout))


def graph_of(listed: Sequence[OpPlan]) -> tuple[list[OpPlan], Graph]:
    """The plans by ordinal, and their graph."""
    by_label = {plan.label: plan for plan in listed}
    plans, deps = canonical_order(
        entries(listed),
        lambda plan: [by_label[dep] for dep in plan.numbered_after],
        lambda plan: plan.label,
    )
    return plans, Graph(deps, [_terms(plan) for plan in plans])


def _retry(plan: OpPlan | UndoPlan) -> RetryPolicy | None:
    return RetryPolicy(plan.attempts, plan.backoff * NS_PER_SECOND) if plan.attempts > 1 else None


def _batch(plan: BatchPlan) -> BatchPolicy:
    return BatchPolicy("batch", plan.size, plan.max_wait * NS_PER_SECOND)


def _terms(plan: OpPlan) -> Terms:
    terms = Terms(
        priority=plan.priority,
        slots=plan.slots,
        spends=plan.spend is not None,
        timeout_ns=nanoseconds(plan.timeout),
        retry=_retry(plan),
        fan_out=plan.fan_out,
        max_wait_ns=nanoseconds(plan.max_wait),
        batch=_batch(plan.batch) if plan.batch else None,
        after=len(plan.after),
        conditional=plan.when is not None,
        always=plan.always,
        fallback=plan.fallback is not None,
        undo=plan.undo,
    )
    return PLAIN if terms == PLAIN else terms
