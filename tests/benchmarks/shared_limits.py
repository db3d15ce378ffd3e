"""What a shared port adds to an op: round trips to Redis, latency and CPU time.

Run it as `python -m tests.benchmarks.shared_limits`. It starts a server of its own on loopback.
"""

import asyncio
import time
from itertools import pairwise
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import issue_runtime as issue
from issue_runtime.redis import RedisLimits
from tests.across_processes.local_redis import LocalRedis

OPS = 2000
RATES = [issue.Rate(1e9, per=1), issue.Rate(1e9, per=1, unit="tokens")]


async def one_at_a_time(ports):
    """From asking to holding the slot, with a pause between ops so that no call serves two."""
    waits = []
    for _ in range(OPS):
        asked = time.perf_counter()
        async with ports[0].slot(spend={"tokens": 10}):
            waits.append(time.perf_counter() - asked)
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.001)
    return waits


async def backlog(ports):
    """From one op's start to the next one's, with all of them waiting."""
    starts = []

    async def work(ctx):
        starts.append(time.perf_counter())
        await asyncio.sleep(0)

    def graph(port):
        return {str(n): issue.op(work, port=port) for n in range(OPS // len(ports))}

    await asyncio.gather(*(issue.retire(graph(port)) for port in ports))
    return [later - start for start, later in pairwise(starts)]


def measure(server, play, ports):
    def trips():
        calls = server.client.info("commandstats")
        return sum(
            calls.get(f"cmdstat_{each}", {}).get("calls", 0) for each in ("evalsha", "blpop")
        )

    before, began = trips(), time.process_time()
    times = asyncio.run(play(ports))
    cpu = (time.process_time() - began) / OPS
    return (trips() - before) / OPS, median(times), quantiles(times, n=100)[-1], cpu


def main():
    with TemporaryDirectory() as folder, LocalRedis(folder) as server:
        shared, pings = RedisLimits(server.url), []
        for _ in range(OPS):
            began = time.perf_counter()
            server.client.ping()
            pings.append(time.perf_counter() - began)
        print(f"A bare round trip takes {median(pings) * 1e3:.2f} ms at the median.")
        print(f"{'':34}trips/op  median ms  p99 ms  CPU ms/op")
        for name, play, slots, clients in [
            ("one op at a time", one_at_a_time, 8, 1),
            ("a backlog", backlog, 64, 1),
            ("4 clients, 1 slot", backlog, 1, 4),
        ]:
            local = [issue.Port(slots, rates=RATES)] * clients
            remote = [issue.Port(slots, name=name, rates=RATES, shared=shared) for _ in local]
            asyncio.run(issue.retire({"warm": issue.op(lambda ctx: None, port=remote[0])}))
            for kind, ports in (("local", local), ("shared", remote)):
                trips, middle, worst, cpu = measure(server, play, ports)
                times = f"{middle * 1e3:11.2f}{worst * 1e3:8.2f}{cpu * 1e3:11.2f}"
                print(f"{name + ', ' + kind:34}{trips:8.2f}{times}")
        time.sleep(3)  # The last charges expire, and then nobody needs the server.


if __name__ == "__main__":
    main()
