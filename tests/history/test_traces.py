"""Our own traces, replayed."""

import pytest

import issue_sim
from issue_sim.conformance.choices import model_keys
from issue_sim.history.keys import from_keys, to_keys

# A replay leaves these out, takes their mean, or draws the work that they cut short.
NOT_EXACT = {
    *("slowdown", "cores", "autoscale", "period", "max_pending", "deadline", "max_wait"),
    *("pause_for", "per_item", "jitter", "times_out"),
}


def exactly_replayed(keys):
    if isinstance(keys, list):  # All attempts of an op have the effects of its last.
        return [
            each for each in keys if not isinstance(each, dict) or each.get("fails") != "prepare"
        ]
    if not isinstance(keys, dict):
        return keys
    kept = {key: exactly_replayed(keys[key]) for key in keys if key not in NOT_EXACT}
    return kept | {"slots": max(kept["slots"])} if "period" in keys and "slots" in keys else kept


def walls(traces):
    return sorted(round(trace.wall_ns / 1e6) for trace in traces if not trace.inside)


@pytest.mark.parametrize("seed", range(40))
def test_a_replay_of_traces_takes_as_long_as_they_did_and_so_does_its_model_file(seed):
    keys = exactly_replayed(model_keys(seed))
    for number, workload in enumerate(keys.get("workloads", {"": keys}).values()):
        if "arrivals" in workload or not number:
            workload["arrivals"] = {"at": [0.001 + 0.0137 * number + 0.2371 * n for n in range(3)]}
    traces = issue_sim.simulate(issue_sim.from_dict(keys))
    model = issue_sim.load(traces)
    assert walls(issue_sim.simulate(model)) == walls(traces)
    assert walls(issue_sim.simulate(from_keys(to_keys(model)))) == walls(traces)


def recorded(op, slots=1, **settings):
    arrivals = {"every": 1, "runs": 40, "warmup": 0}
    keys = {"ports": {"p": {"slots": slots}}, "ops": {"a": {"port": "p", **op}}, **settings}
    return issue_sim.load(issue_sim.simulate(issue_sim.from_dict(keys | {"arrivals": arrivals})))


def test_a_recorded_failure_is_no_miss():
    model = recorded({"duration": 2.5, "fails": 0.5}, slots=8)
    assert issue_sim.plan(model, "max<=2.5s").slots == {"p": 3}


@pytest.mark.parametrize(
    ("op", "settings"), [({"max_wait": 1}, {}), ({}, {"deadline": 4})], ids=["shed", "too late"]
)
def test_what_a_lack_of_slots_cut_short_is_demand_and_a_miss(op, settings):
    model = recorded({"duration": 3.5, **op}, slots=2, **settings)
    assert issue_sim.plan(model, "max<=1h").slots == {"p": 4}


def test_a_reservation_counts_until_the_work_corrects_it():
    port = {"rates": [{"limit": 1_000, "per": 60, "unit": "tokens"}]}
    op = {"port": "p", "duration": 5, "spend": {"tokens": 500}, "spent": {"tokens": 10}}
    keys = {"ports": {"p": port}, "ops": {"a": op}, "arrivals": {"at": list(range(1, 11))}}
    traces = issue_sim.simulate(issue_sim.from_dict(keys))
    assert max(walls(traces)) > 15_000
    assert walls(issue_sim.simulate(issue_sim.load(traces))) == walls(traces)
