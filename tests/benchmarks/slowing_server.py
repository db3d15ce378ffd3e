"""Record the runtime against a local server that slows under load, and predict other loads.

    python -m tests.benchmarks.slowing_server [--seconds 300] [--seed 3] [--virtual]

A call takes 130 ms plus 16 ms for each call in flight when it arrives, give or take a tenth. It
exits 1 if the mean at twice the traffic, or on fewer slots, is off by over 8%. Other load
on the machine shows up as error. `--virtual` calls the server directly, on a virtual clock.
"""

import argparse
import asyncio
import gc
import random
import sys
from contextlib import nullcontext
from statistics import fmean

import issue_runtime as issue
import issue_sim
from tests.benchmarks.accuracy import watched

TARGET = 0.08
PER_SECOND = 15
# The slots, and so many times the traffic.
SETUPS = {
    "recorded": (12, 1),
    "twice the traffic": (12, 2),
    "half the slots": (6, 1),
    "a third of them": (4, 1),
}


async def traces_of(slots, traffic, options, chance):
    in_flight, loop, port = 0, asyncio.get_running_loop(), issue.Port(slots, name="server")

    async def serve(ctx=None):
        nonlocal in_flight
        in_flight += 1
        await asyncio.sleep((0.130 + 0.016 * in_flight) * chance.gammavariate(100, 0.01))
        in_flight -= 1

    async def answer(reader, writer):
        await serve()
        writer.close()

    async def call(ctx):
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        await reader.read()
        writer.close()

    server = nullcontext() if options.virtual else await asyncio.start_server(answer, "127.0.0.1")
    work = serve if options.virtual else call
    runs, due = [], loop.time()
    async with server, asyncio.TaskGroup() as requests:
        end = due + options.seconds
        while (due := due + chance.expovariate(PER_SECOND * traffic)) < end:
            await asyncio.sleep(due - loop.time())
            runs.append(requests.create_task(issue.retire({"call": issue.op(work, port=port)})))
    return [run.result().trace for run in runs]


async def record(options):
    """All at once, each with a server of its own."""
    tasks = [
        asyncio.create_task(traces_of(*setup, options, random.Random(f"{options.seed} {name}")))
        for name, setup in SETUPS.items()
    ]
    await watched(asyncio.wait(tasks))
    return [task.result() for task in tasks]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--virtual", action="store_true", help="leave the machine out of it")
    options = parser.parse_args()
    gc.disable()  # With so many runs kept, a collection would stall the servers.
    recordings = (issue.testing.run if options.virtual else asyncio.run)(record(options))
    gc.enable()
    fit = issue_sim.fit(recordings[0])
    print(*fit.notes, "setup              slots    runs  real mean   error", sep="\n")
    errors = []
    for (name, (slots, _)), traces in zip(SETUPS.items(), recordings, strict=True):
        real, traffic = fmean(t.wall_ns for t in traces) / 1e9, len(traces) / len(recordings[0])
        played = issue_sim.run(fit.model, slots={"server": slots}, traffic=traffic, gains=False)
        errors.append(played.wall.mean / real - 1)
        print(f"{name:18}{slots:6}{len(traces):8}{real * 1e3:8.0f} ms{errors[-1]:+8.1%}")
    sys.exit(max(map(abs, errors)) > TARGET)


if __name__ == "__main__":
    main()
