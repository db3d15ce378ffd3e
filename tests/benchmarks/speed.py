"""CPU time and memory, as ratios to baselines in the same run.

python -m tests.benchmarks.speed [SECTION...]
"""

import asyncio
import gc
import graphlib
import inspect
import os
import platform
import resource
import subprocess
import sys
import time
import tracemalloc
from functools import partial
from importlib.util import find_spec

import anyio

import issue_runtime as issue
import issue_sim
from issue_sim.backends.simulator import play_each
from issue_sim.model import draw
from issue_spec.machine import scheduler
from tests.benchmarks import peers, shapes
from tests.benchmarks.shapes import FIVE_OPS, SHAPES, SLOTS

OPS = 10_000


def cpu_seconds(job):
    gc.collect()
    began = time.process_time()
    result = job()
    if inspect.iscoroutine(result):

        async def discard():  # asyncio.run would take the repr of a large result.
            await result

        asyncio.run(discard())
    return time.process_time() - began


def best(*jobs, rounds=7):
    """Each job's shortest time. They take turns, so that all meet the same noise."""
    times = [[cpu_seconds(job) for job in jobs] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def show(what, ours, baseline, count=OPS, unit="op"):
    each = 1e6 / count
    figures = f"({ours * each:.1f} against {baseline * each:.1f} us per {unit})"
    print(f"{what:<52}{ours / baseline:6.2f}  {figures}", flush=True)


def runtime():
    for name, make in SHAPES.items():
        shape = make(OPS)
        times = best(partial(shapes.on_runtime, shape), partial(shapes.by_hand, shape))
        show(f"runtime / hand-written asyncio, {name}", *times)
    runs = 300

    async def requests(run, bound):
        shared = bound(SLOTS)
        for _ in range(runs):
            await run(FIVE_OPS, shared)

    ours, floor, theirs = best(
        partial(requests, shapes.on_runtime, issue.Port),
        partial(requests, shapes.bare_countdown, int),
        partial(requests, shapes.by_hand, asyncio.Semaphore),
        rounds=25,
    )
    show("a five-op run / hand-written asyncio", ours, theirs, runs, "run")
    show("a bare countdown of it / hand-written asyncio", floor, theirs, runs, "run")


def slot():
    uses = 3_000

    async def use(make_guard, tasks):
        guard = make_guard()

        async def one_task():
            for _ in range(uses // tasks):
                async with guard():
                    await asyncio.sleep(0)

        await asyncio.gather(*[one_task() for _ in range(tasks)])

    def limiter():
        made = anyio.CapacityLimiter(4)
        return lambda: made

    for how, tasks in ("uncontended", 1), ("contended", 100):
        times = best(partial(use, lambda: issue.Port(4).slot, tasks), partial(use, limiter, tasks))
        show(f"port.slot / CapacityLimiter, {how}", *times, uses, "use")


def stalls():
    """The longest turn of the loop, without the collector's own pauses, beside plain asyncio's."""

    async def longest_turn(tasks, is_ready, stop):
        while not is_ready():
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        gc.collect()
        gc.disable()
        ended, longest, last = (
            asyncio.gather(*tasks, return_exceptions=True),
            0,
            time.process_time(),
        )
        stop()
        while not ended.done():
            await asyncio.sleep(0)
            longest, last = max(longest, time.process_time() - last), time.process_time()
        gc.enable()
        return longest

    async def waits(began, *_):
        began.append(None)
        await asyncio.sleep(3600)

    async def cancel_ours(size):
        began = []
        run = asyncio.create_task(issue.all(range(size), partial(waits, began), port=issue.OPEN))
        return await longest_turn([run], lambda: len(began) == size, run.cancel)

    async def cancel_theirs(size):
        began = []
        tasks = asyncio.gather(*[waits(began) for _ in range(size)], return_exceptions=True)
        return await longest_turn([tasks], lambda: len(began) == size, tasks.cancel)

    async def abort_ours(size):
        port, signal = issue.Port(SLOTS), issue.Signal()
        graphs = [{"a": issue.op(lambda ctx: ctx.signal.wait(), port=port)} for _ in range(size)]
        runs = [asyncio.create_task(issue.retire(graph, signal=signal)) for graph in graphs]
        return await longest_turn(runs, lambda: True, signal.abort)

    for what, ours, size in [
        ("cancelling 100,000 running ops", cancel_ours, 100_000),
        ("aborting 20,000 runs", abort_ours, 20_000),
    ]:
        times = asyncio.run(ours(size)), asyncio.run(cancel_theirs(size))
        show(f"longest turn, {what} / tasks", *times, 1, "turn")


def simulator():
    for name, make in SHAPES.items():
        shape = make(OPS)
        simulate = partial(issue_sim.simulate, shapes.model_of(shape))
        show(f"simulate / usual SimPy, {name}", *best(simulate, partial(shapes.usual_simpy, shape)))

    day = 86_400
    model = shapes.model_of(FIVE_OPS, arrivals={"every": 1, "runs": day})
    theirs = partial(shapes.usual_simpy, FIVE_OPS, day, 1)

    def as_planned():
        return max(trace.wall_ns for _, trace in play_each(draw(model)))

    streamed, kept, usual = best(as_planned, partial(issue_sim.simulate, model), theirs, rounds=3)
    show("a simulated day of them, as planned / usual SimPy", streamed, usual, day, "run")
    show("the same with every trace kept / usual SimPy", kept, usual, day, "run")


def memory():
    async def peak(run):
        shape = shapes.wide(OPS)
        gc.collect()
        tracemalloc.start()
        await run(shape)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most / OPS

    ours, theirs = asyncio.run(peak(shapes.on_runtime)), asyncio.run(peak(shapes.by_hand))
    what = "peak memory / hand-written asyncio, wide"
    print(f"{what:<52}{ours / theirs:6.2f}  ({ours:.0f} against {theirs:.0f} bytes per op)")


def scale():
    for name, make in SHAPES.items():
        runs, simulations = [], []
        for size in (1_000_000, 100_000):
            shape = make(size)
            runs.append(best(partial(shapes.on_runtime, shape), rounds=3)[0] / size)
            simulate = partial(issue_sim.simulate, shapes.model_of(shape))
            simulations.append(best(simulate, rounds=3)[0] / size)
            del shape, simulate
        show(f"runtime at 1,000,000 ops / at 100,000, {name}", *runs, count=1)
        show(f"simulate at 1,000,000 ops / at 100,000, {name}", *simulations, count=1)


def abort():
    async def seconds_per_abort(queued):
        port, gate = issue.Port(1), asyncio.Event()
        signals = [issue.Signal() for _ in range(queued + 1)]
        runs = [
            asyncio.create_task(
                issue.retire({"op": issue.op(lambda ctx: gate.wait(), port=port)}, signal=signal)
            )
            for signal in signals
        ]
        await asyncio.sleep(0)
        assert issue.scoreboard({"port": port})["port"].pending == queued
        gc.collect()
        began = time.process_time()
        for signal in signals[:0:-2]:
            signal.abort()
        for run in runs[:0:-2]:
            await run
        seconds = time.process_time() - began
        gate.set()
        await asyncio.gather(*runs)
        return seconds / (queued // 2)

    times = [[asyncio.run(seconds_per_abort(n)) for n in (20_000, 2_000)] for _ in range(5)]
    many, few = map(min, zip(*times, strict=True))
    show("aborting 10,000 of 20,000 runs / 1,000 of 2,000", many, few, 1, "run")


def maybe():
    def plain(ctx, *values):
        return None

    def by_graphlib(shape):
        values = {}
        for op in graphlib.TopologicalSorter(dict(enumerate(shape))).static_order():
            values[op] = plain(None, *[values[dep] for dep in shape[op]])

    shape = shapes.layered(OPS)
    times = best(
        lambda: issue.maybe.retire(shapes.build(shape, issue.Port(SLOTS), plain)),
        partial(by_graphlib, shape),
    )
    show("maybe.retire of plain work / a loop over graphlib", *times)


def start():
    # Bytecode is kept, as it is in an install.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def seconds(code):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, env=env)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    command = "import sys; from issue_sim.cli import main; sys.argv[1:] = ['--help']; main()"
    for what, code in [
        ("import issue_runtime", "import issue_runtime"),
        ("issue-sim --help", command),
    ]:
        times = [(seconds(code), seconds("import asyncio")) for _ in range(9)]
        show(f"{what} / import asyncio", *map(min, zip(*times, strict=True)), 1, "process")


def against_peers():
    for module, run in [
        ("async_dag", peers.on_async_dag),
        ("dask", peers.on_dask),
        ("hamilton", peers.on_hamilton),
    ]:
        if find_spec(module) is None:
            print(f"{module} is not installed")
            continue
        for name, make in SHAPES.items():
            # Hamilton recurses along a chain, so it cannot run a long one.
            size = OPS // 100 if (module, name) == ("hamilton", "chain") else OPS
            shape = make(size)
            times = best(partial(shapes.on_runtime, shape), partial(run, shape), rounds=3)
            show(f"runtime / {module}, {name}, {size:,} ops", *times, size)


SECTIONS = {
    f.__name__: f for f in (runtime, slot, stalls, simulator, memory, scale, abort, maybe, start)
}
SECTIONS["peers"] = against_peers

if __name__ == "__main__":
    how = "pure" if scheduler.__file__.endswith(".py") else "compiled"
    print(f"Python {platform.python_version()} on {platform.machine()}, {how}")
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
