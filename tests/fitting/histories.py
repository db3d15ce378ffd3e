"""Made-up CI histories with known patterns, and a replay of them that shares no code with ours.

A run is a build and then some tests side by side, all on one pool, first come, first served.
Times are seconds from a Monday's midnight.
"""

import heapq
import math
import random
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from tests.fitting.records import table

HOUR, DAY = 3_600, 86_400


@dataclass(frozen=True)
class Pattern:
    """What a history is like. The defaults are steady and independent."""

    slots: tuple[int, ...] = (12,)  # recorded at each of these in turn
    per_hour: float = 10
    days: float = 14
    daily: bool = False
    weekly: bool = False
    bursts: bool = False
    groups: tuple[int, ...] = (1,)
    clients: int = 0
    scale: float = 0  # the deviation of the log of a run's factor
    linked: bool = False  # a long build has more tests after it
    slowdown: float = 0  # the factor grows by so much for each further slot in use
    patience: float = math.inf  # the mean time for which a run waits for its build to start
    tests: int = 3


@dataclass
class Run:
    arrival: float
    work: list[float]
    patience: float
    rows: list[tuple] = field(default_factory=list)
    left: int = 0


def arrivals(pattern, chance):
    def factor(time):
        hour, day = time / HOUR % 24, time // DAY % 7
        by_hour = 0.25 + 2.6 * math.exp(-(((hour - 13.3) / 3.9) ** 2)) if pattern.daily else 1
        by_day = (1.3 if day < 5 else 0.25) if pattern.weekly else 1
        return by_hour * by_day * ((3.5 if busy else 0.55) if pattern.bursts else 1)

    time, busy, switch = 0.0, True, 0.0
    most = 14 * pattern.per_hour / HOUR / (sum(pattern.groups) / len(pattern.groups))
    while (time := time + chance.expovariate(most)) < pattern.days * DAY:
        while time > switch:
            busy = not busy
            switch += chance.expovariate(1 / (HOUR / 2 if busy else 3 * HOUR))
        if 14 * chance.random() < factor(time):
            yield from (time + n * chance.random() for n in range(chance.choice(pattern.groups)))


def demand(pattern, seed):
    """Each run's arrival, and the work of its build and of each of its tests."""
    chance, runs = random.Random(seed), []
    for arrival in sorted(arrivals(pattern, chance)):
        scale = chance.lognormvariate(-(pattern.scale**2) / 2, pattern.scale)
        build, tests = 40 + chance.gammavariate(4, 35), pattern.tests
        if pattern.linked:
            build, tests = (3 * build, 3 * tests) if chance.random() < 0.15 else (build / 2, 2)
        work = [build, *(chance.gammavariate(6, 50) for _ in range(tests))]
        patience = pattern.patience * chance.uniform(0.5, 1.5)
        runs.append(Run(arrival, [scale * each for each in work], patience))
    return runs


def serve(runs, pattern, slots, *, patient=True):
    """Play the runs, and give each its rows: job, queued, start and end. Return their times."""
    runs = [Run(run.arrival, run.work, run.patience, [], len(run.work)) for run in runs]
    coming, queue, running, walls, order = deque(runs), deque(), [], [], count()
    now = progress = 0.0

    def pace(in_use):
        return 1 + pattern.slowdown * (in_use - 1)

    def arrive():
        coming[0].arrival = now
        queue.append((coming.popleft(), 0, now))

    for _ in range(pattern.clients):
        now = runs[0].arrival
        arrive()
    while coming or queue or running:
        starting = []
        while queue and len(running) + len(starting) < slots:
            run, job, queued = queue.popleft()
            if not (patient or job) and now - queued > run.patience:
                run.rows.append((job, queued, "", queued + run.patience))
            else:
                starting.append((run, job, queued))
        for run, job, queued in starting:
            due = progress + run.work[job]
            heapq.heappush(running, (due, next(order), run, job, queued, now))
        slower = pace(max(1, len(running)))
        ends = now + (running[0][0] - progress) * slower if running else math.inf
        if coming and not pattern.clients and coming[0].arrival < ends:
            progress, now = progress + (coming[0].arrival - now) / slower, coming[0].arrival
            arrive()
        elif running:
            now, (progress, _, run, job, queued, started) = ends, heapq.heappop(running)
            run.rows.append((job, queued, started, now))
            run.left -= 1
            queue += [(run, test, now) for test in range(1, len(run.work)) if not job]
            if not run.left:
                walls.append(now - run.arrival)
                if pattern.clients and coming:
                    arrive()
    return runs, walls


def write_history(path, pattern, runs):
    """The table that a CI system would export."""
    rows, numbers = [], count()
    for part, slots in enumerate(pattern.slots):
        some = runs[part * len(runs) // len(pattern.slots) :][: len(runs) // len(pattern.slots)]
        for run, number in zip(
            serve(some, pattern, slots, patient=False)[0], numbers, strict=False
        ):
            for job, *times in run.rows:
                name, needs = (f"test-{job}", "build") if job else ("build", "")
                status = "cancelled" if times[1] == "" else "success"
                rows.append((number, name, needs, "linux", slots, *times, status))
    return table(path, rows, "run,job,needs,pool,pool_size,queued_at,started_at,finished_at,status")


def history(path, seed=0, **keys):
    pattern = Pattern(**keys)
    return write_history(path, pattern, demand(pattern, seed))
