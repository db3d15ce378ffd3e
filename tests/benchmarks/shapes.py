"""The graphs that are timed, as each op's deps by position, and each way of running one."""

import asyncio
import random

import simpy

import issue_runtime as issue
from issue_sim.model import from_dict

SLOTS = 64
LAYER = 100


def chain(size):
    return [(op - 1,) if op else () for op in range(size)]


def wide(size):
    return [()] * size


def layered(size):
    """Layers of 100, in which each op needs three ops of the layer before."""
    pick = random.Random(0).sample
    return [
        tuple(pick(range((op // LAYER - 1) * LAYER, op // LAYER * LAYER), 3)) if op >= LAYER else ()
        for op in range(size)
    ]


SHAPES = {"chain": chain, "wide": wide, "layered": layered}
FIVE_OPS = [(), (0,), (0,), (0,), (1, 2, 3)]


async def yield_once(ctx, *values):
    await asyncio.sleep(0)


def build(shape, port, work=yield_once):
    ops = []
    for deps in shape:
        ops.append(issue.op(work, *[ops[dep] for dep in deps], port=port))
    return {f"n{index}": op for index, op in enumerate(ops)}


async def on_runtime(shape, port=None):
    outcome = await issue.retire(build(shape, port or issue.Port(SLOTS)))
    assert outcome.status == "succeeded"
    return outcome


async def by_hand(shape, semaphore=None):
    """What users write: a task per op, which awaits its deps and then takes a semaphore."""
    semaphore = semaphore or asyncio.Semaphore(SLOTS)

    async def run(deps):
        values = [await dep for dep in deps]
        async with semaphore:
            return await yield_once(None, *values)

    tasks = []
    for deps in shape:
        tasks.append(asyncio.create_task(run([tasks[dep] for dep in deps])))
    return await asyncio.gather(*tasks)


async def bare_countdown(shape, _=None):
    """The floor for a task per op: it only counts deps down, with no bound, checks or record."""
    loop, missing, values = asyncio.get_running_loop(), list(map(len, shape)), {}
    dependents, ended, tasks = [[] for _ in shape], loop.create_future(), []

    async def run(op):
        values[op] = await yield_once(None, *[values[dep] for dep in shape[op]])
        for dependent in dependents[op]:
            missing[dependent] -= 1
            if not missing[dependent]:
                tasks.append(loop.create_task(run(dependent), name=f"n{dependent}"))
        if len(values) == len(shape):
            ended.set_result(None)

    for op, deps in enumerate(shape):
        for dep in deps:
            dependents[dep].append(op)
        if not deps:
            tasks.append(loop.create_task(run(op), name=f"n{op}"))
    await ended


def duration(op):
    return 1 + op * 7 % 10


def model_of(shape, **settings):
    ops = {
        f"n{op}": {"port": "p", "deps": [f"n{dep}" for dep in deps], "duration": duration(op)}
        for op, deps in enumerate(shape)
    }
    return from_dict({"ports": {"p": {"slots": SLOTS}}, "ops": ops, **settings})


def usual_simpy(shape, runs=1, every=0):
    """SimPy as it is usually written: a process per op, `AllOf` and a `Resource`."""
    env = simpy.Environment()
    port = simpy.Resource(env, SLOTS)

    def run_op(op, deps):
        if deps:
            yield simpy.AllOf(env, deps)
        with port.request() as slot:
            yield slot
            yield env.timeout(duration(op))

    def arrive():
        for _ in range(runs):
            processes = []
            for op, deps in enumerate(shape):
                processes.append(env.process(run_op(op, [processes[dep] for dep in deps])))
            yield env.timeout(every)

    env.process(arrive())
    env.run()
