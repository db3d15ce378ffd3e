"""Small models whose answers can be worked out by hand or from queueing theory."""

from math import exp, factorial

import numpy as np

from issue_sim import from_dict
from issue_sim.measure import RunTimes


def exponential(mean):
    return {"dist": "exponential", "mean": mean}


def op(**keys):
    return {"port": "open", "duration": 1, **keys}


def one_op(slots, duration, arrivals=None, port=None, settings=None, **op):
    """One op, `job`, on one port, `p`."""
    return from_dict(
        {
            **(settings or {}),
            "ports": {"p": {"slots": slots, **(port or {})}},
            "ops": {"job": {"port": "p", "duration": duration, **op}},
            **({"arrivals": arrivals} if arrivals else {}),
        }
    )


def queue(servers, service, per_second, runs):
    """Poisson arrivals at so many servers, with a tenth of the runs as warm-up."""
    return one_op(servers, service, {"rate": per_second, "runs": runs, "warmup": runs // 10})


def graham():
    """The nine tasks of Graham's "Bounds on multiprocessing timing anomalies" (1969)."""
    times = [3, 2, 2, 2, 4, 4, 4, 4, 9]
    deps = {5: ["T4"], 6: ["T4"], 7: ["T4"], 8: ["T4"], 9: ["T1"]}
    ops = {
        f"T{n}": {"port": "p", "duration": time, "deps": deps.get(n, [])}
        for n, time in enumerate(times, 1)
    }
    return from_dict({"name": "graham", "ports": {"p": {"slots": 3}}, "ops": ops})


def erlang_b(servers, erlangs):
    """The share of arrivals that find all servers busy, when none may wait."""
    blocked = 1.0
    for server in range(1, servers + 1):
        blocked = erlangs * blocked / (server + erlangs * blocked)
    return blocked


def erlang_c(servers, erlangs):
    """The chance that an arrival at an M/M/c queue has to wait."""
    all_busy = erlangs**servers / factorial(servers) * servers / (servers - erlangs)
    return all_busy / (all_busy + sum(erlangs**k / factorial(k) for k in range(servers)))


def erlang_wait(servers, erlangs):
    """The mean wait in an M/M/c queue whose mean service takes 1."""
    return erlang_c(servers, erlangs) / (servers - erlangs)


def erlang_percentile(servers, erlangs, share):
    """The time within which `share` of that queue's runs end: a wait, if any, and a service."""
    from scipy.optimize import brentq

    waits, drain = erlang_c(servers, erlangs), servers - erlangs

    def longer_than(t):
        after_a_wait = (drain * exp(-t) - exp(-drain * t)) / (drain - 1)
        return (1 - waits) * exp(-t) + waits * after_a_wait

    return brentq(lambda t: longer_than(t) - (1 - share), 0, 1000)


def pollaczek_khinchine(per_second, mean, second_moment):
    """The mean wait in an M/G/1 queue."""
    return per_second * second_moment / (2 * (1 - per_second * mean))


def lindley(rng, load, runs, warmup=None):
    """Run times in an M/M/1 queue, by Lindley's recursion and not by our simulator."""
    service, gaps = rng.exponential(1, runs), rng.exponential(1 / load, runs)
    walk = np.concatenate([[0], np.cumsum(service[:-1] - gaps[1:])])
    walls = (walk - np.minimum.accumulate(walk) + service)[warmup or runs // 10 :]
    return RunTimes.of(walls * 1e9, np.ones(len(walls), bool))
