"""Targets on waiting, the least quota, and verdicts that the runs played cannot support."""

import pytest

import issue_sim
from issue_sim import InputError, from_dict
from tests.planning.models import erlang_wait, exponential, one_op, queue

QUOTA = "ports.p.rates[0].limit"


def two_pools(first="a"):
    """Four jobs of 10 s on one pool and four of 1 s on another, all at once."""
    ops = {
        "long": {"port": first, "duration": 10, "count": 4},
        "short": {"port": "b", "duration": 1, "count": 4},
    }
    return from_dict({"ports": {first: {"slots": 1}, "b": {"slots": 1}}, "ops": ops})


@pytest.mark.parametrize(
    ("target", "sizes", "value"),
    [
        ("wait.max<=0", (4, 4), 0),
        ("wait.max<=10s", (2, 1), 10),
        ("a.wait.max<10s", (4, 1), 0),
        ("b.wait.mean<=500ms", (1, 2), 0.5),
        ("wait.p50<=0", (1, 3), 0),
        (" a.WAIT.p99.9 <= 10s", (2, 1), 10),
    ],
)
def test_a_target_limits_the_waits_of_all_ops_or_of_one_port(target, sizes, value):
    plan = issue_sim.plan(two_pools(), target)
    assert tuple(plan.slots.values()) == sizes
    assert plan.confirmation.verdicts[0].value == value


@pytest.mark.parametrize("port", ["us-east.gpu", "gpu:a100", "wait"])
def test_a_ports_name_may_have_dots_and_colons(port):
    assert issue_sim.plan(two_pools(port), f"{port}.wait.max<=10s").slots[port] == 2


def test_a_target_on_an_unknown_port_is_refused():
    with pytest.raises(InputError, match="unknown port 'c'"):
        issue_sim.plan(two_pools(), "c.wait.p95<=1s")


def test_the_size_for_a_mean_wait_is_that_of_erlang_c():
    assert erlang_wait(5, 3) > 0.11 > 0.06 > 0.04 > erlang_wait(6, 3)
    plan = issue_sim.plan(queue(1, exponential(1), 3, 500), "wait.mean<=60ms", replications=10)
    assert plan.slots == {"p": 6}
    assert "the mean wait is" in plan.conclusion


def test_the_other_questions_take_targets_on_waiting():
    study = issue_sim.compare(two_pools(), {"more": {"ports.a.slots": 2}}, "a.wait.max<=10s")
    assert [(each.port, each.change) for each in study.differences] == [("a", -20)]
    levels = issue_sim.tradeoff(two_pools(), ["a.wait.max<=0", "a.wait.max<=30s"])
    assert [point.slots["a"] for point in levels.points] == [4, 1]
    even = one_op(1, 4, {"every": 10, "runs": 20})
    assert issue_sim.headroom(even, "wait.max<=0").traffic == 2.5


def spender(slots=None, **port):
    """Ten calls at once, of 1,000 tokens and a second each."""
    rates = [{"limit": 1000, "per": 60, "unit": "tokens"}]
    return one_op(slots, 1, port={"rates": rates, **port}, count=10, spend={"tokens": 1000})


@pytest.mark.parametrize("values", [range(1, 10**9), [9000, 5000, 4999, 500, 96_000]])
def test_the_quota_is_the_least_that_meets_the_target(values):
    plan = issue_sim.plan(spender(), "max<=61s", {QUOTA: values}, slots={"p": None})
    assert plan.settings == {QUOTA: 5000}


def test_slots_come_before_the_quota_only_if_they_have_a_price():
    question = "max<=61s", {QUOTA: range(1000, 20_001, 1000)}
    free, priced = (issue_sim.plan(each, *question) for each in (spender(9), spender(9, price=2)))
    assert (free.settings[QUOTA], free.slots) == (5000, {"p": 5})
    assert (priced.settings[QUOTA], priced.slots) == (9000, {"p": 1})


@pytest.mark.parametrize("values", [[1000, 2000], [2000, 1000]])
def test_a_quota_that_is_too_small_is_diagnosed_at_its_largest(values):
    plan = issue_sim.plan(spender(), "max<=61s", {QUOTA: values}, slots={"p": None})
    assert f"At best, with {QUOTA}=2000" in plan.conclusion


def test_a_sweep_says_how_many_runs_fail_and_where():
    model = one_op(1, 10, {"at": [0, 1, 2, 3]}, {"max_pending": 0})
    conclusion = issue_sim.sweep(model, {"p": [2, 4]}).conclusion
    assert "50% with 2 slots on p do not succeed, against 0% with 4" in conclusion


def hourly_quota(**arrivals):
    port = {"rates": [{"limit": 125, "per": "1h"}], "max_pending": 0}
    return one_op(8, 1, {"rate": "180/h", **arrivals}, port)


@pytest.mark.parametrize(
    "ask",
    [
        lambda model: issue_sim.plan(model, "shed<=1%", replications=2),
        lambda model: issue_sim.sweep(model, {"p": [8]}, "shed<=1%", replications=2),
        lambda model: issue_sim.headroom(model, "shed<=1%", replications=2),
        lambda model: issue_sim.tradeoff(model, "shed<=1%", replications=2),
        lambda model: issue_sim.compare(model, {"x": {"scale": 2}}, "shed<=1%", replications=2),
    ],
    ids=["plan", "sweep", "headroom", "tradeoff", "compare"],
)
def test_runs_that_end_before_a_quota_fills_support_no_verdict(ask):
    result = ask(hourly_quota(runs=30))
    assert "too short" in result.unsupported
    assert result.conclusion.startswith("The runs played cannot support an answer.")
    assert not (getattr(result, "feasible", None) or getattr(result, "traffic", None))


def test_a_model_that_leaves_its_length_open_fills_its_quota():
    plan = issue_sim.plan(hourly_quota(), "shed<=1%", replications=2)
    assert not plan.feasible and "is 144% of what the rate" in plan.conclusion
    assert 0.6 < issue_sim.headroom(hourly_quota(), "shed<=1%", replications=2).traffic < 0.72


def test_a_history_is_planned_in_few_playings():
    """Jobs of a minute come every 2 seconds, so 30 are under way."""
    rows = [{"pool": "p", "submitted": 2 * n, "duration": 60} for n in range(400)]
    plan = issue_sim.plan(issue_sim.load(rows), "wait.p95<=1s")
    assert (plan.slots, plan.tried) == ({"p": 30}, 3)


def test_a_period_in_which_a_tenant_never_uses_the_port_does_not_stop_the_plan():
    jobs = [(n, "cpu", "acme") for n in range(8)] + [(0, "gpu", "acme"), (7, "gpu", "other")]
    rows = [{"submitted": 1800 * n, "pool": p, "tenant": t, "duration": 60} for n, p, t in jobs]
    plan = issue_sim.plan(issue_sim.load(rows), "acme:gpu.wait.max<=0")
    assert (plan.slots["gpu"], len(plan.periods)) == (1, 4)


def test_a_range_that_ends_below_the_cautious_size_has_no_answer():
    """One job of 100 s comes every 50 s, and every other waited 200 s beside free slots."""
    times = [(50 * n, 50 * n + 200 * (n % 2)) for n in range(100)]
    keys = "submitted", "start", "end", "pool", "pool_size"
    rows = [dict(zip(keys, (at, go, go + 100, "p", 20), strict=True)) for at, go in times]
    model = issue_sim.load(rows)
    cautious = issue_sim.plan(model, "p95<=10m").slots["p"]
    plan = issue_sim.plan(model, "p95<=10m", {"p": range(1, cautious)})
    assert (plan.feasible, plan.range["p"][1]) == (False, None)
    assert "call for more than" in plan.conclusion
