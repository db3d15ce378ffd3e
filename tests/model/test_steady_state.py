"""Models with neither `runs` nor `warmup` reach their steady state, and others say if not."""

import pytest

import issue_sim
from issue_sim.model import from_dict
from tests.planning.models import erlang_b

ABOUT_A_MINUTE = {"dist": "exponential", "mean": 60}


def model_of(port, arrivals, duration=ABOUT_A_MINUTE, **op):
    ops = {"call": {"port": "p", "duration": duration, **op}}
    return from_dict({"ports": {"p": port}, "ops": ops, "arrivals": arrivals})


def quota(**arrivals):
    port = {"rates": [{"limit": 5_000, "per": "1h"}]}
    return model_of(port, {"rate": "7200/h", **arrivals}, duration=1, max_wait="10s")


def loss_system(slots, **arrivals):
    """500 erlangs."""
    return model_of({"slots": slots, "max_pending": 0}, {"rate": "500/min", **arrivals})


def spans(model):
    """The seconds of warm-up and of the whole replication, by workload."""
    arrivals = (each.arrivals for each in model.workloads)
    return [(each.warmup / each.per_second, each.runs / each.per_second) for each in arrivals]


def test_a_quota_sheds_what_is_over_it():
    analysis = issue_sim.run(quota(), replications=1, gains=False)
    assert analysis.shed == pytest.approx(1 - 5_000 / 7_200, abs=0.01)
    assert analysis.unsupported is None


def test_a_large_pool_loses_what_erlang_b_says():
    assert erlang_b(527, 500) < 0.01 < erlang_b(526, 500)
    analysis = issue_sim.run(loss_system(510), replications=3, gains=False)
    assert analysis.shed == pytest.approx(erlang_b(510, 500), rel=0.3)
    assert analysis.ports["p"].busy == pytest.approx(500 * (1 - erlang_b(510, 500)), rel=0.015)
    # A thousand runs would end before this size had lost any.
    assert not issue_sim.plan(loss_system(600), "shed<=1%", {"p": [434]}, replications=1).feasible


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (quota(runs=1_000), "a rate of port 'p' spans 1"),
        (quota(runs=8_000, warmup=7_200), "a rate of port 'p' spans 1"),
        (loss_system(527, runs=1_000), "port 'p' fills in"),
        (model_of({"slots": 1}, {"rate": "58/h", "runs": 300}), "the queue at port 'p' builds"),
        (model_of({"slots": 1}, {"rate": "66/h", "runs": 300}, max_wait="2h"), "the backlog"),
        (model_of({"slots": [1, 9], "period": "1w"}, {"rate": "9/h", "runs": 99}), "the schedule"),
    ],
)
def test_too_few_runs_are_told_with_their_cause_and_mended_by_leaving_them_out(model, cause):
    assert cause in model.why_unsteady()
    assert model.lengthened() is model
    assert model.with_keys({"arrivals.runs": None, "arrivals.warmup": None}).why_unsteady() is None


@pytest.mark.parametrize(
    "model",
    [
        model_of({"slots": 10}, {"rate": "516/h", "runs": 300, "warmup": 30}),
        model_of({"rates": [{"limit": 5_000, "per": "1h"}]}, {"rate": "100/h", "runs": 20}),
        model_of({"slots": 1}, {"at": [0] * 100}),
        model_of({"slots": 2}, {"concurrent": 50, "runs": 100}),
    ],
)
def test_ordinary_models_are_not_doubted(model):
    assert model.why_unsteady() is None


def test_a_model_with_no_long_time_scale_plays_a_thousand_runs():
    assert spans(model_of({"slots": 10}, {"rate": "1/min"})) == [(0, pytest.approx(60_000))]


def test_a_fuller_port_needs_more_runs_and_keeps_its_first_ones():
    roomy = model_of({"slots": 100}, {"rate": "1170/h"})
    tight = roomy.with_slots({"p": 20})
    assert tight.runs_played == roomy.runs_played
    assert tight.why_unsteady()
    longer = tight.lengthened()
    assert longer.runs_played > 5 * roomy.runs_played
    assert (longer.why_unsteady(), longer.lengthened()) == (None, longer)
    short, long = ([(r.arrival_ns, r.ops) for r in m.script().runs] for m in (roomy, longer))
    assert long[: len(short)] == short


def test_more_traffic_may_bring_a_quota_into_play():
    calm = quota().with_traffic(0.1)
    assert spans(calm)[0][1] < 3_600 < spans(calm.with_traffic(10))[0][1] / 2


def test_a_time_scale_that_is_too_long_to_play_is_told():
    model = model_of({"rates": [{"limit": 10**8, "per": "30d"}]}, {"rate": 50}, max_wait=1)
    assert model.ops_played <= 1_000_000
    assert "too short to show the steady state" in model.why_unsteady()


def test_streams_that_share_ports_last_equally_long():
    def workload(**arrivals):
        return {"ops": {"a": {"port": "p", "duration": 1}}, "arrivals": arrivals}

    workloads = {
        "often": workload(rate="200/h"),
        "seldom": workload(rate="5/h"),
        "daily": workload(rate=["1/h", "30/h"], period="1d"),
    }
    first, *others = spans(from_dict({"ports": {"p": {"slots": 3}}, "workloads": workloads}))
    assert others == [pytest.approx(first)] * 2


def test_only_runs_that_the_steady_state_can_spare_are_cut():
    long = model_of({"slots": 10}, {"rate": "8/min", "runs": 100_000})
    assert long.shortened(0.1).runs_played == 10_000
    for model, share in ((long, 0.001), (quota(), 0.1)):
        assert model.shortened(share) is model


def test_a_busy_stream_is_not_stretched_past_all_limits_by_a_long_period():
    def workload(**arrivals):
        return {"ops": {"a": {"port": "open", "duration": 1}}, "arrivals": arrivals}

    workloads = {"busy": workload(rate=100), "weekly": workload(rate=["1/h", 0], period="1w")}
    model = from_dict({"workloads": workloads})
    assert model.runs_played < 3_000_000
    assert any("stop arriving" in note for note in model.notes)


def test_more_traffic_multiplies_a_burst_that_gives_no_runs():
    assert model_of({}, {"every": 0}).with_traffic(2).runs_played == 2_000
