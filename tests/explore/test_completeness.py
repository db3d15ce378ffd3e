"""Every case runs, and once: against counts and orders worked out with no scheduler."""

import asyncio
from collections import Counter
from itertools import combinations, permutations
from math import comb, factorial

import anyio
import pytest

import issue_runtime as issue
from issue_runtime import testing
from tests.explore.graphs import (
    Ledger,
    apart,
    every_case,
    graph_of,
    instant,
    orders,
    plain,
    sleeper,
)


def dags(labels):
    pairs = list(combinations(labels, 2))
    for count in range(len(pairs) + 1):
        for edges in combinations(pairs, count):
            yield {label: [dep for dep, op in edges if op == label] for label in labels}


def topological_orders(deps):
    return sorted(
        "".join(order)
        for order in permutations(deps)
        if all(order.index(dep) < order.index(op) for op in deps for dep in deps[op])
    )


def test_every_dag_of_four_sleeping_ops_ends_in_each_of_its_orders_once():
    for deps in dags("abcd"):
        assert orders(lambda deps=deps: graph_of(deps)) == topological_orders(deps)


@pytest.mark.parametrize("work", [plain, instant, issue.in_thread(plain, context=True)])
def test_work_that_never_sleeps_ends_in_every_order_too(work):
    for deps in dags("abc"):
        found = orders(lambda deps=deps: graph_of(deps, work))
        assert sorted(set(found)) == topological_orders(deps)
        assert len(found) <= len(set(found)) + 1  # Once more as written, with nothing held.


def test_the_order_that_the_code_has_as_written_is_among_them():
    async def early(ctx):
        ctx.opts.append("b")
        await asyncio.sleep(1)

    def build():
        return {"a": issue.op(plain, port=issue.OPEN), "b": issue.op(early, port=issue.OPEN)}

    assert set(orders(build)) == {"ab", "ba"}


@pytest.mark.parametrize("sleep", [asyncio.sleep, anyio.sleep, testing.sleep])
def test_work_interleaves_at_every_sleep(sleep):
    async def thrice(ctx):
        for seconds in (3, 1, 2):
            await sleep(seconds)
            ctx.opts.append(ctx.label)

    found = orders(lambda: graph_of(apart("ab"), thrice))
    assert len(set(found)) == len(found) == comb(6, 3)


@pytest.mark.parametrize("slots", [1, 2, 3])
@pytest.mark.parametrize("bound", ["port", "window"])
def test_under_contention_an_op_ends_only_once_it_can_have_had_a_slot(slots, bound):
    possible = [
        "".join(order)
        for order in permutations("abcde")
        if all("abcde".index(op) < ended + slots for ended, op in enumerate(order))
    ]
    assert len(possible) == factorial(slots) * slots ** (5 - slots)
    if bound == "port":
        assert orders(lambda: graph_of(apart("abcde"), port=issue.Port(slots))) == possible
    else:
        assert orders(lambda: graph_of(apart("abcde")), window=slots) == possible


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_each_order_meets_each_fault_and_each_abort(count):
    labels = "abcd"[:count]
    cases = every_case(lambda: graph_of(apart(labels)), skip="cancel *")
    found = Counter(
        (outcome.status, outcome.primary and outcome.primary.label, "".join(notes))
        for outcome, notes in cases
    )
    expected = Counter({("aborted", None, ""): 1})
    for order in map("".join, permutations(labels)):
        expected["succeeded", None, order] = 1
        expected["aborted", None, order] = count  # Before each of the ends.
        for label in labels:
            expected["failed", label, order] = 1  # As it returns.
            expected["failed", label, order.replace(label, "")] = 1  # As it begins.
    assert found == expected


def test_each_prepare_and_commit_meets_a_fault_and_an_abort():
    async def work(ctx):
        await ctx.prepare(Ledger(), None)
        await asyncio.sleep(1)
        ctx.request(Ledger(), None)

    def short(note):
        return {"prepare": "p", "commit": "c", "compensate": "u"}[note.split()[0]] + note[-1]

    cases = every_case(lambda: graph_of(apart("a"), work), skip=["cancel *", "fault after *"])
    assert sorted((outcome.status, " ".join(map(short, notes))) for outcome, notes in cases) == [
        ("aborted", ""),
        ("aborted", "p0 p1 c0 c1 u1 u0"),
        ("aborted", "p0 p1 c0 u1 u0"),
        ("aborted", "p0 p1 u1 u0"),
        ("aborted", "p0 u0"),  # In the first prepare,
        ("aborted", "p0 u0"),  # and in the sleep.
        ("failed", ""),  # As the work begins,
        ("failed", ""),  # and in the first prepare.
        ("failed", "p0 p1 c0 u1 u0"),
        ("failed", "p0 p1 u1 u0"),
        ("failed", "p0 u0"),  # As the work returns,
        ("failed", "p0 u0"),  # and in the second prepare.
        ("succeeded", "p0 p1 c0 c1"),
    ]


def test_two_injections_meet_every_pair_of_faults():
    cases = every_case(lambda: graph_of(apart("abc")), injections=2, skip="cancel *")
    faulted = {
        "".join(label for label in outcome if outcome[label].status == "faulted")
        for outcome, _ in cases
    }
    assert faulted == {"", "a", "b", "c", "ab", "ac", "bc"}


def test_children_of_a_fan_out_end_in_every_order():
    def build():
        source = issue.op(lambda ctx: range(3), port=issue.OPEN)
        return {"x": issue.fan_out(sleeper, source, port=issue.OPEN, tolerant=True)}

    assert set(orders(build)) == set(map("".join, permutations(["x[0]", "x[1]", "x[2]"])))
    assert {
        child.label
        for outcome, _ in every_case(build)
        if outcome.status == "succeeded"
        for child in outcome["x"].value
        if child.status == "faulted"
    } == {"x[0]", "x[1]", "x[2]"}


def test_a_budget_of_exactly_every_case_is_exhaustive_and_one_less_is_not():
    def explore(budget):
        return testing.explore(
            lambda notes: graph_of(apart("abcd")),
            lambda outcome, notes: None,
            state=list,
            injections=0,
            budget=budget,
        )

    assert str(explore(24)) == "exhaustive: 24 cases (24 succeeded)"
    assert str(explore(23)) == "sampled with seed 0: 23 cases (23 succeeded)"


def test_a_sample_depends_on_its_seed_alone_and_reaches_every_op():
    labels = "abcdefghijkl"

    def sample(seed, **options):
        cases = []
        found = testing.explore(
            lambda notes: graph_of(apart(labels)),
            lambda outcome, notes: cases.append((outcome.trace.primary, "".join(notes))),
            state=list,
            budget=60,
            seed=seed,
            **options,
        )
        assert (found.exhaustive, found.cases, found.seed) == (False, 60, seed)
        return cases

    assert sample(1) == sample(1) != sample(2)
    assert {primary for primary, _ in sample(1)} == {None, *labels}
    assert len(set(sample(1, injections=0))) == 60
