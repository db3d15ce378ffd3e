"""How often `compare`, `headroom` and the search of a pool's bounds are right.

    python -m tests.benchmarks.decisions [SEEDS]

The truth comes from Erlang C and, for pools, from trying every choice on the same draws.
"""

import sys

from scipy.optimize import brentq

import issue_sim
from tests.planning.models import erlang_percentile, erlang_wait, exponential, one_op, queue

QUEUES = [(2, 1.2), (6, 4.5)]  # servers, and arrivals in a mean service


def differences(seeds):
    for servers, rate in QUEUES:
        truths = {
            "mean": erlang_wait(servers + 1, rate) - erlang_wait(servers, rate),
            "p95": erlang_percentile(servers + 1, rate + 1e-6, 0.95)
            - erlang_percentile(servers, rate + 1e-6, 0.95),
        }
        model, covered = queue(servers, exponential(1), rate, 600), dict.fromkeys(truths, 0)
        for seed in range(seeds):
            study = issue_sim.compare(model, {"more": {"ports.p.slots": servers + 1}}, seed=seed)
            for each in study.differences:
                low, high = each.interval
                covered[each.statistic] += low <= truths[each.statistic] <= high
        print(f"compare, {servers} servers: of {seeds} intervals, these cover the truth: {covered}")


def headroom(seeds):
    for servers, rate in QUEUES:
        truth = brentq(
            lambda f, c=servers, r=rate: erlang_percentile(c, r * f, 0.95) - 5, 0.01, 1.24
        )
        model = queue(servers, exponential(1), rate * 0.8, 600)
        studies = [issue_sim.headroom(model, "p95<=5s", seed=seed) for seed in range(seeds)]
        worst = max(abs(0.8 * study.traffic / truth - 1) for study in studies)
        safe = sum(0.8 * (study.safe_traffic or 0) <= truth for study in studies)
        print(f"headroom, {servers} servers: at worst {worst:.1%} off; safe in {safe} of {seeds}")


def pools(seeds):
    excess = []
    for seed in range(seeds):
        startup, idle, limit = [(2, 1, 4), (0.5, 0.2, 3.6), (4, 3, 5)][seed % 3]
        port = {"price": 2, "autoscale": {"min": 0, "max": 1, "startup": startup, "idle": idle}}
        model = one_op(None, exponential(1), {"rate": 4, "runs": 300, "warmup": 30}, port)
        vary = {"p.min": range(11), "p.max": range(4, 16)}
        found, best = (
            issue_sim.plan(model, f"p95<={limit}", vary, seed=seed, replications=8, **how)
            for how in ({"effort": 0.01}, {"exhaustive": True})
        )
        assert best.exhaustive and not found.exhaustive
        excess.append(found.cost / best.cost - 1)
    exact = sum(each <= 0 for each in excess)
    print(f"pools: the cheapest in {exact} of {seeds}; at worst {max(excess):.1%} dearer")


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 30
    differences(count)
    headroom(max(1, count // 10))
    pools(max(1, count // 5))
