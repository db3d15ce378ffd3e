from random import Random

import pytest

from issue_sim.backends.simulator import play_runs
from issue_sim.model import draw, from_dict

PORTS = [
    {"slots": 1},
    {"slots": 3},
    {"slots": 4, "overhead": 1},
    {"slots": 3, "per_key": 2},
    {"slots": 3, "rates": [{"limit": 4, "per": 3}]},
    {"slots": 4, "slowdown": {"1": 1, "4": 2}},
    {"slots": [1, 0, 4], "period": 9},
    {"autoscale": {"max": 4, "startup": 2, "idle": 3}},
]
ARRIVALS = [{"every": 0}, {"every": 4}, {"rate": 0.3}, {"concurrent": 3}]
SETTINGS = [{}, {}, {"on_fault": "halt"}, {"on_fault": "cancel"}, {"tenants": {"x": 1, "y": 2}}]
RARE_SETTINGS = [{"window": 2}, {"deadline": 9}, {"abort_at": 7}]
RARE_KEYS = [
    {"priority": 1},
    {"timeout": 2},
    {"when": 0.5},
    {"pauses": True},
    {"port": ["p", "q"]},
    {"batch": {"size": 2}, "port": "q"},
    {"count": {"dist": "empirical", "samples": [1, 3]}},
    {"count": 0},
]


def random_op(random, earlier):
    """Whole seconds make many ties, in which the order of ops shows."""
    op = {
        "port": random.choice(["p", "q", "open"]),
        "duration": random.choice([0, 1, 2, {"dist": "empirical", "samples": [0, 1, 3]}]),
        "deps": [name for name in earlier if random.random() < 0.4],
    }
    if random.random() < 0.5:
        op |= {"count": random.randint(1, 4), "tolerant": random.random() < 0.3}
    if random.random() < 0.4:
        op |= {"fails": 0.1, "retry": {"attempts": 2, "backoff": random.randint(0, 1)}}
    return op


def random_workload(random):
    ops = {}
    for name in "abcde"[: random.randint(1, 5)]:
        ops[name] = random_op(random, ops)
    settings = random.choice(SETTINGS if random.random() < 0.9 else RARE_SETTINGS)
    if random.random() < 0.2:
        ops["rare"] = {"port": "p", "duration": 3, **random.choice(RARE_KEYS)}
    shuffled = dict(random.sample(list(ops.items()), len(ops)))
    return {"ops": shuffled, "arrivals": {**random.choice(ARRIVALS), "runs": 12}, **settings}


def random_model(seed):
    random = Random(seed)
    workloads = {name: random_workload(random) for name in "vw"}
    ports = {name: random.choice(PORTS) for name in "pq"}
    return from_dict({"ports": ports, "workloads": workloads})


def endings(script):
    """What a flat script must tell, and how many of its runs were put on another graph."""
    sizes = {}
    played = list(play_runs(script._replace(sizes=sizes)))
    heads = [(n, run.tenant, t.name, t.started_ns, t.wall_ns, t.status) for n, run, t in played]
    return (heads, sizes), sum(run.workload.graph.plain for _, run, _ in played)


def test_flat_runs_end_when_and_as_they_would_have():
    flattened = 0
    for seed in range(300):
        model = random_model(seed)
        whole, plain = endings(draw(model, seed))
        flat, now_plain = endings(draw(model, seed, flat=True))
        assert flat == whole, seed
        flattened += now_plain - plain
    assert flattened > 2_000


@pytest.mark.parametrize(("width", "is_flat"), [(5, True), (1_000, False)])
def test_one_wide_fan_out_after_another_stays_as_it_is(width, is_flat):
    op = {"port": "open", "duration": 1, "count": width}
    ops = {"a": op, "b": {**op, "deps": ["a"]}}
    model = from_dict({"ops": ops, "arrivals": {"every": 1, "runs": 10}})
    assert next(iter(draw(model, flat=True).runs)).workload.graph.plain == is_flat
