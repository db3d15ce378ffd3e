"""Capacity questions with known answers, worked out by code that shares nothing with the planner.

    python -m tests.benchmarks.known_sizes    # writes known_sizes.json again, in about five minutes

Each question's target lies 2.5% from the true figure at one of the two sizes that decide it.
"""

import json
import random
from collections import deque
from heapq import heappop, heappush
from itertools import count, product
from math import exp, floor, inf, log
from operator import le
from pathlib import Path

import numpy as np

from tests.planning.models import erlang_percentile, erlang_wait

FILE = Path(__file__).with_suffix(".json")
RUNS, WARMUP = 500, 50
ROUGH, EXACT = 30, 800  # replications
MARGIN = 1.025
Z95 = 1.6448536
# Slots that the work keeps busy, the statistic, and the size that is to be the answer.
ERLANG = [(2.4, "p95", 4), (7.5, "mean", 10), (16, "p50", 19), (5, "p99", 7)]


def generated(seed):
    """A model of one to three ports, at one run a second, and the statistic to aim at."""
    rng, ports, ops = random.Random(seed), {}, {}
    statistic = rng.choice(["mean", "p50", "p90", "p95", "p95"])
    for name in "abc"[: (1, 2, 1, 2, 3)[seed % 5]]:
        spread = rng.choice([1.3, 1.6, 2, 2.5, 5])  # of the p95 over the p50
        p50 = round(rng.uniform(3, 10), 2)
        duration = {"dist": "lognormal", "p50": p50, "p95": round(p50 * spread, 2)}
        ops[name] = {"port": name, "duration": duration, "deps": rng.sample([*ops], len(ops) > 0)}
        ports[name] = {"slots": 1, "price": rng.choice([1, 2, 5])}
        if statistic != "mean" and rng.random() < 0.4:
            ops[name] |= {"fails": 0.1, "retry": {"attempts": 3, "backoff": 1, "factor": 1}}
        if rng.random() < 0.3:
            ports[name]["rates"] = [{"limit": 15, "per": 10}]
    arrivals = {"rate": 1, "runs": RUNS, "warmup": WARMUP}
    return {"ports": ports, "ops": ops, "arrivals": arrivals}, statistic


def sigma(op):
    return log(op["duration"]["p95"] / op["duration"]["p50"]) / Z95


def run_times(model, sizes, replication):
    """One replication, as a plain loop over a heap. A run that fails takes for ever."""
    rng, ops = np.random.default_rng(replication), list(model["ops"].values())
    names = range(len(ops))  # Each op has a port of its own.
    arrivals = rng.exponential(1, RUNS).cumsum().tolist()
    times = [
        (op["duration"]["p50"] * rng.lognormal(0, sigma(op), (RUNS, 3))).tolist() for op in ops
    ]
    fails = [(rng.random((RUNS, 3)) < op.get("fails", 0)).tolist() for op in ops]
    after = [[n for n in names if op["port"] in ops[n]["deps"]] for op in ops]
    rates = [(port.get("rates") or [None])[0] for port in model["ports"].values()]
    issued = [rate and deque([-inf] * rate["limit"], rate["limit"]) for rate in rates]
    free, queues, ends = list(sizes), [deque() for _ in ops], [0.0] * RUNS
    events, awaited = [(arrivals[0], "join", 0, 0, 0)], [None] * len(ops)
    while events:
        now, kind, op, run, attempt = heappop(events)
        if kind == "join":
            queues[op].append((run, attempt))
            if op == attempt == 0 and run + 1 < RUNS:
                heappush(events, (arrivals[run + 1], "join", 0, run + 1, 0))
        elif kind == "end":
            free[op] += 1
            if not fails[op][run][attempt]:
                ends[run] = max(ends[run], now)
                for following in after[op]:
                    heappush(events, (now, "join", following, run, 0))
            elif attempt < 2:
                heappush(events, (now + 1, "join", op, run, attempt + 1))
            else:
                ends[run] = inf
        while queues[op] and free[op]:
            if rates[op]:
                if (due := issued[op][0] + rates[op]["per"]) > now:
                    if due != awaited[op]:
                        awaited[op] = due
                        heappush(events, (due, "due", op, 0, 0))
                    break
                issued[op].append(now)
            run, attempt = queues[op].popleft()
            free[op] -= 1
            heappush(events, (now + times[op][run][attempt], "end", op, run, attempt))
    return np.subtract(ends, arrivals)[WARMUP:]


def figure(model, statistic, sizes, replications):
    times = np.concatenate([run_times(model, sizes, n) for n in range(replications)])
    if statistic == "mean":
        return float(times.mean())
    return float(np.quantile(times, float(statistic[1:]) / 100, method="inverted_cdf"))


def question(seed):
    """The question about a generated model, or None if its sizes differ too little or too much."""
    model, statistic = generated(seed)
    prices = [port["price"] for port in model["ports"].values()]
    busy = [
        op["duration"]["p50"] * exp(sigma(op) ** 2 / 2) * (1.11 if "fails" in op else 1)
        for op in model["ops"].values()
    ]

    def rank(sizes):
        return np.dot(prices, sizes), sum(sizes), sizes

    aim = tuple(round(each + 0.8 * each**0.5) for each in busy)
    choices = product(*(range(floor(each / 0.99) + 1, round(2 * each) + 8) for each in busy))
    cheaper = sorted((each for each in choices if rank(each) <= rank(aim)), key=rank)
    too_slow, figures, bar = [], {}, 1.15 * figure(model, statistic, aim, ROUGH)
    for port in range(len(aim)):  # The sizes that are too slow however large the others are.
        for size in range(aim[port] - 1, 0, -1):
            sizes = tuple(size if other == port else RUNS for other in range(len(aim)))
            if figure(model, statistic, sizes, ROUGH) > bar:
                too_slow.append(sizes)
                break
    for sizes in reversed(cheaper):
        if not any(all(map(le, sizes, other)) for other in too_slow):
            figures[sizes] = figure(model, statistic, sizes, ROUGH)
            too_slow += [sizes] * (figures[sizes] > bar)
    answer = min(figures, key=figures.get)
    rivals = sorted((each for each in figures if rank(each) < rank(answer)), key=figures.get)
    if not rivals or not 1.045 < figures[rivals[0]] / figures[answer] < 1.8:
        return None
    near = [each for each in rivals[1:] if figures[each] < 1.08 * figures[rivals[0]]]
    meets = figure(model, statistic, answer, EXACT)
    misses = min(figure(model, statistic, each, EXACT) for each in (rivals[0], *near))
    return aimed(seed, model, statistic, answer, meets, misses)


def erlang_question(index, busy, statistic, slots):
    def formula(slots):
        if statistic == "mean":
            return 1 + erlang_wait(slots, busy)
        return erlang_percentile(slots, busy + 1e-6, float(statistic[1:]) / 100)

    model = {
        "ports": {"a": {"slots": 1}},
        "ops": {"a": {"port": "a", "duration": {"dist": "exponential", "mean": 1}}},
        "arrivals": {"rate": busy, "runs": 1_500, "warmup": 300},
    }
    return aimed(index, model, statistic, [slots], formula(slots), formula(slots - 1))


def aimed(number, model, statistic, answer, meets, misses):
    if misses < meets * MARGIN**2:
        return None
    limit = meets * MARGIN if number % 2 else misses / MARGIN
    slots = dict(zip(model["ports"], answer, strict=True))
    figures = {"meets": round(meets, 4), "misses": round(misses, 4)}
    return {"target": f"{statistic}<={limit:.4f}", "slots": slots, **figures, "model": model}


def main():
    questions = [erlang_question(index, *each) for index, each in enumerate(ERLANG)]
    for seed in count(100):  # The planner was tuned on models/ci.toml, and on seeds below these.
        questions = list(filter(None, [*questions, question(seed)]))
        FILE.write_text("[\n" + ",\n".join(map(json.dumps, questions)) + "\n]\n")
        if len(questions) == 22:
            return


if __name__ == "__main__":
    main()
