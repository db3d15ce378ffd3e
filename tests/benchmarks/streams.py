"""A streamed ingestion against the same job in plain asyncio, and predictions of it and an agent.

python -m tests.benchmarks.streams [--virtual] [cost million reader batches agent]

Each ingestion of `cost` and `million` has a new process, whose own CPU time and peak memory count.
With `--virtual`, `batches` and `agent` have a virtual clock and sleeps for the provider, so that a
busy machine cannot disturb them.
"""

import asyncio
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import quantiles

import issue_runtime as issue
import issue_sim
from tests.benchmarks import stream_jobs as jobs


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1_000


def ingest(way, count, url, in_processes, width=8):
    """CPU seconds, megabytes above the idle process, and the seconds until the first result."""

    async def main():
        async with jobs.client(url, width) as call:
            with jobs.open_store() as store:
                idle, cpu, began = peak_mb(), time.process_time(), time.monotonic()
                first, total = None, 0
                async for number in way(jobs.documents(count), call, store, in_processes):
                    first = first or time.monotonic() - began
                    total += number
                assert total == sum(range(count))
                return time.process_time() - cpu, peak_mb() - idle, first

    return asyncio.run(main())


def show(what, way, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        cpu, megabytes, first = fresh.submit(ingest, way, *arguments).result()
    figures = f"{cpu:6.1f} CPU s {megabytes:5.1f} MB, first result after {first:.2f} s"
    print(f"{what + ', ' + way.__name__:<50}{figures}", flush=True)
    return cpu


def cost(url):
    """From the job in the docs to the one with the least work of its own."""
    for what, width, in_processes in (
        ("parsed in processes, 768 numbers", 768, True),
        ("parsed on the loop, 768 numbers", 768, False),
        ("parsed on the loop, 8 numbers", 8, False),
    ):
        ways = jobs.ours, jobs.plain
        ours, plain = (show(what, way, 100_000, url, in_processes, width) for way in ways)
        print(f"{what}: ours / plain {ours / plain:.2f}")


def million(_):
    show("1,000,000, with no HTTP or processes", jobs.ours, 1_000_000, None, False)


def reader(url):
    pulled = 0

    def counted():
        nonlocal pulled
        for document in jobs.documents(1_000):
            pulled += 1
            yield document

    async def main():
        read = most = 0
        async with jobs.client(url) as call:
            async for _ in jobs.ours(counted(), call, print_nothing, False):
                read += 1
                await asyncio.sleep(0.005)
                most = max(most, pulled - read)
        return most

    print(f"a slow reader: {asyncio.run(main())} pulled and not read, in a window of {jobs.WINDOW}")


def print_nothing(*_):
    pass


def run(main, url):
    return asyncio.run(main) if url else issue.testing.run(main)


def keeping(traces):
    return [lambda event: isinstance(event, issue.RunEnded) and traces.append(event.trace)]


async def recorded_ingestion(url, size, per_item):
    """Its traces. The stream is inside an op, so the whole job is one run, which comes last."""
    traces = []

    async def job(ctx):
        async with jobs.client(url) as call:

            def embed(texts):
                return call(texts, 1 + per_item * len(texts))

            source = jobs.documents(768)
            async for _ in jobs.ours(source, embed, print_nothing, False, size, keeping(traces)):
                pass

    graph = {"ingest": issue.op(job, port=issue.OPEN)}
    (await issue.retire(graph, observers=keeping(traces))).raise_unless_succeeded()
    return traces


def compare(what, predicted, real):
    print(f"{what:<60}{predicted:7.3f} s against {real:7.3f} s  {predicted / real - 1:+.1%}")


def batches(url):
    from issue_sim.model import with_keys  # Not above, where each worker process would import it.

    async def record(per_item):
        return {size: await recorded_ingestion(url, size, per_item) for size in (16, 32, 64)}

    for provider, per_item in (("a fixed time", 0), ("10 ms more an item", 0.01)):
        recorded = run(record(per_item), url)
        for sizes in ([32], [16, 32]):
            fit = issue_sim.fit(
                [trace for size in sizes for trace in recorded[size]], replications=1
            )
            [name] = fit.model.inner
            model = with_keys(fit.model, {f"workloads.{name}.ops.embed.batch.size": 64})
            predicted = issue_sim.run(model, gains=False, replications=3, workers=1).wall.mean
            real = recorded[64][-1].wall_ns / 1e9
            compare(f"{provider}, batches of 64 from {sizes}", predicted, real)
            print(*(f"    {note}\n" for note in fit.notes if "batch" in note), sep="", end="")


def agent(url):
    async def sessions(slots, seed, observers):
        async with jobs.client(url) as call:
            return await jobs.agent(call, slots, 16, 90, seed, observers)

    traces = []
    run(sessions(16, 1, keeping(traces)), url)
    analysis = issue_sim.run(
        issue_sim.fit(traces, replications=1).model, slots={"llm": 8}, gains=False, workers=1
    )
    # One run's p95 is itself uncertain by a tenth, so they are also judged together.
    walls = {f"traffic {seed}": run(sessions(8, seed, ()), url) for seed in range(2, 7)}
    walls["all of those"] = [wall for each in walls.values() for wall in each]
    for name, each in walls.items():
        real = quantiles(each, n=20)[-1]
        compare(f"an agent's p95 on 8 slots from 16, {name}", analysis.wall.p95, real)


SECTIONS = {each.__name__: each for each in (cost, million, reader, batches, agent)}

if __name__ == "__main__":
    names = [name for name in sys.argv[1:] if name != "--virtual"] or SECTIONS
    with jobs.provider() as address:
        for name in names:
            is_virtual = "--virtual" in sys.argv and name in ("batches", "agent")
            SECTIONS[name](None if is_virtual else address)
