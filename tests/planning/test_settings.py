"""Varying model keys other than sizes."""

import pytest

import issue_sim
from issue_sim import InputError
from issue_sim.planning.axes import parse_vary
from tests.planning.models import one_op

MODEL = one_op(4, 1, count=12)


def test_a_sweep_varies_any_key_beside_the_sizes():
    sweep = issue_sim.sweep(MODEL, {"window": [1, 3], "p": [2, 4]}, "max<=4", analyse=True)
    assert [(*p.settings.values(), *p.slots.values(), p.wall.mean) for p in sweep.points] == [
        (1, 2, 12),
        (1, 4, 12),
        (3, 2, 6),
        (3, 4, 4),
    ]
    assert (sweep.best, sweep.settings, sweep.analysis.wall.mean) == ({"p": 4}, {"window": 3}, 4)
    assert "4 slots on p with window=3" in sweep.conclusion


def test_a_plan_sizes_the_ports_for_each_value_and_takes_the_cheapest():
    plan = issue_sim.plan(MODEL, "max<=4", {"ops.job.duration": ["5s", "2s", "1s"]})
    assert (plan.slots, plan.settings) == ({"p": 3}, {"ops.job.duration": "1s"})
    others = {p.settings["ops.job.duration"]: (p.slots["p"], p.outcome) for p in plan.points}
    assert (others["2s"], others["5s"][1]) == ((6, "meets"), "misses")
    assert [row["chosen"] for row in plan.rows()].count(True) == 1


def test_with_every_port_fixed_a_plan_takes_the_first_value_that_will_do():
    plan = issue_sim.plan(MODEL, "max<=4", {"window": range(1, 6)}, slots={"p": 4})
    assert (plan.slots, plan.settings) == ({}, {"window": 3})
    assert plan.conclusion.startswith("Use window=3.")
    assert not issue_sim.plan(MODEL, "max<=2", {"window": [1, 2]}, slots={"p": 4}).feasible


def test_a_ports_size_is_a_size_under_its_key_too():
    assert issue_sim.plan(MODEL, "max<=4", {"ports.p.slots": range(1, 9)}).slots == {"p": 3}


def test_values_are_written_as_sizes_or_as_in_a_model():
    texts = ["window = 2..6:2, 16", "ops.job.duration=10ms,0.5", "p=1,open"]
    assert parse_vary(MODEL, texts) == {
        "window": [2, 4, 6, 16],
        "ops.job.duration": ["10ms", 0.5],
        "p": [1, None],
    }


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["ops.jbo.count=1,2"], "--vary ops.jbo.count: unknown op 'jbo'"),
        (["window=0,1"], "--vary window"),
        (["window=1,,2"], "give numbers"),
        (["window=1..999"], "to 200 combinations"),
        (["window=1", "window=2"], "given twice"),
        (["q=1"], "unknown port 'q'"),
    ],
)
def test_a_key_or_a_value_that_makes_no_sense_is_refused(texts, cause):
    with pytest.raises(InputError, match=cause):
        issue_sim.sweep(MODEL, parse_vary(MODEL, texts))
