"""The tenants example under load, over real HTTP on loopback, beside what else one might write.

    python -m tests.benchmarks.serving [flood] [virtual] [processes] [--seconds 60] [--seed 0]

Arrivals are Poisson, and the same for each way of serving. Times are as the clients see them, and
refusals are from the provider's own log. The prediction is from models/tenants.toml.
"""

import argparse
import asyncio
import os
import sys
import tomllib
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib import import_module
from random import Random
from statistics import quantiles
from tempfile import TemporaryDirectory
from typing import NamedTuple

import issue_runtime as issue
import issue_sim
from issue_sim.model import from_dict
from tests.across_processes.local_redis import LocalRedis
from tests.shared_data import ROOT

sys.path.insert(0, str(ROOT / "docs" / "examples"))
example, stand_in = import_module("tenants"), import_module("provider")
Limits = stand_in.Limits

SECONDS_OF_WORK, MEAN_TOKENS = 0.4, 175
QUIET = {f"quiet{number}": 1.0 for number in range(5)}


class Answer(NamedTuple):
    tenant: str
    status: int
    seconds: float


class Semaphores(example.Service):
    """One for each tenant around one for all, of the port's sizes. They know nothing of rates."""

    def __init__(self, http, limits, timeout=example.DEADLINE):
        super().__init__(http, example.port_within(limits))
        self.timeout = timeout
        self.of_all = asyncio.Semaphore(limits.concurrency)
        self.of_tenant = defaultdict(lambda: asyncio.Semaphore(limits.concurrency * 3 // 4))

    async def summarize(self, tenant, text):
        async with asyncio.timeout(self.timeout) as wait, self.of_tenant[tenant], self.of_all:
            wait.reschedule(None)  # A call that was cut off would go on at the provider.
            return (await self.ask_provider(text))["summary"]


def capacity(limits):
    """Requests a second."""
    span = limits.span * (1 + example.MARGIN)
    by_rates = min(limits.requests, limits.tokens / MEAN_TOKENS) / span
    return min(limits.concurrency / SECONDS_OF_WORK, by_rates)


def now():
    return asyncio.get_running_loop().time()


async def arrive(call, rates, seconds, seed):
    """Each tenant's requests at its rate, whether or not the earlier ones have been answered."""
    random, began, at, calls = Random(f"{seed} {list(rates)}"), now(), 0, []
    while (at := at + random.expovariate(sum(rates.values()))) < seconds:
        [tenant] = random.choices(list(rates), list(rates.values()))
        text = " ".join(random.choices(stand_in.WORDS, k=random.randint(60, 240)))
        await asyncio.sleep(max(began + at - now(), 0))
        calls.append(asyncio.create_task(call(tenant, text)))
    return await asyncio.gather(*calls)


async def post(http, tenant, text):
    sent = now()
    async with http.post(f"/tenants/{tenant}/summaries", json={"text": text}) as response:
        await response.read()
    return Answer(tenant, response.status, now() - sent)


async def send(url, rates, seconds, seed):
    async with example.client_of(url) as http:
        return await arrive(partial(post, http), rates, seconds, seed)


def of_the_quiet(answers):
    """How many of their requests were lost, and the p95 of the rest."""
    quiet = [each for each in answers if each.tenant in QUIET]
    served = [each.seconds for each in quiet if each.status == 200]
    return f"{len(quiet) - len(served):4} of {len(quiet):4}{quantiles(served, n=20)[-1]:9.3f} s"


def new_provider(limits):
    return stand_in.Provider(0, limits, SECONDS_OF_WORK, flaky=False)


async def flooded(way, limits, seconds, seed):
    provider = new_provider(limits)
    async with provider.serve() as provider_url, example.client_of(provider_url) as http:
        port = example.port_within(limits)
        service = example.Service(http, port) if way == "port" else Semaphores(http, limits)
        async with example.serve(example.create_app(service)) as (url, _):
            answers = await send(url, {"flood": 2 * capacity(limits), **QUIET}, seconds, seed)
    return answers, len(provider.refused)


def predicted(limits, seconds):
    model = tomllib.loads((ROOT / "models" / "tenants.toml").read_text("utf-8"))
    model["ports"]["llm"]["rates"][1]["limit"] = limits.tokens
    model["tenants"]["flood"] = 2 * capacity(limits)
    rate = 2 * capacity(limits) + sum(QUIET.values())
    model["arrivals"] = {"rate": rate, "runs": round(rate * seconds)}
    analysis = issue_sim.run(from_dict(model), replications=10, gains=False, workers=1)
    return analysis.tenants["quiet"].wall.p95, analysis.shed


def flood(seconds, seed):
    print("bound by  served by    quiet lost  quiet p95    shed  refused  load average")
    for bound, limits in {"slots": Limits(), "tokens": Limits(tokens=3500)}.items():
        for way in ("port", "semaphores"):
            answers, refused = asyncio.run(flooded(way, limits, seconds, seed))
            shed = sum(each.status == 429 for each in answers) / len(answers)
            print(
                f"{bound:10}{way:11}{of_the_quiet(answers)}{shed:8.1%}{refused:9}"
                f"{os.getloadavg()[0]:14.1f}",
                flush=True,
            )
        p95, shed = predicted(limits, seconds)
        print(f"{bound:10}{'(predicted)':23}{p95:9.3f} s{shed:8.1%}", flush=True)


async def flooded_with_no_http(way, seconds, seed):
    limits = Limits()
    port = example.port_within(limits)
    service = {
        "port": example.Service(None, port),
        "semaphores": Semaphores(None, limits),
        "no timeout": Semaphores(None, limits, timeout=None),
    }[way]

    async def ask_provider(text):
        await asyncio.sleep(SECONDS_OF_WORK * Random(text).uniform(0.5, 1.5))
        return {"summary": "", "tokens": MEAN_TOKENS}

    async def call(tenant, text):
        sent, status = now(), 200
        try:
            await service.summarize(tenant, text)
        except (issue.QueueFull, TimeoutError):
            status = None
        return Answer(tenant, status, now() - sent)

    service.ask_provider = ask_provider
    return await arrive(call, {"flood": 2 * capacity(limits), **QUIET}, seconds, seed)


def virtual(seconds, seed):
    """The flood on the slots, twenty times as long, on a virtual clock that has no noise."""
    for way in ("port", "semaphores", "no timeout"):
        answers = issue.testing.run(flooded_with_no_http(way, 20 * seconds, seed))
        print(f"{'virtual':10}{way:11}{of_the_quiet(answers)}", flush=True)


@asynccontextmanager
async def service_process(*flags):
    script = [sys.executable, example.__file__, *map(str, flags)]
    process = await asyncio.create_subprocess_exec(*script, stdout=asyncio.subprocess.PIPE)
    try:
        url = (await process.stdout.readline()).decode().strip()
        async with example.client_of(url) as http:  # So that it is warm, and the server open.
            while (await post(http, "warm", "up")).status == 504:
                pass
        yield url
    finally:
        process.kill()
        await process.wait()


async def two_processes(limits, flags, load, seconds, seed):
    """One gets nine tenths of the requests."""
    provider = new_provider(limits)
    async with AsyncExitStack() as stack:
        provider_url = await stack.enter_async_context(provider.serve())
        urls = [
            await stack.enter_async_context(service_process("--provider", provider_url, *flags))
            for _ in range(2)
        ]
        each = load * capacity(limits) / 10
        tenants = [{f"{n}": 3 * each for n in range(3)}, {"3": each}]
        sends = (send(url, of, seconds, seed) for url, of in zip(urls, tenants, strict=True))
        one, other = await asyncio.gather(*sends)
    return one + other, len(provider.refused)


def processes(seconds, seed):
    limits = Limits(concurrency=16, requests=40)
    whole, half = ["--concurrency", 16, "--requests", 40], ["--concurrency", 8, "--requests", 20]
    print("load  limits       requests  shed  other failures  refused  load average")
    for load, way in [(0.8, "shared"), (0.8, "half each"), (2, "shared"), (2, "whole each")]:
        with TemporaryDirectory() as folder, LocalRedis(folder) as server:
            flags = {"shared": [*whole, "--redis", server.url], "half each": half}.get(way, whole)
            answers, refused = asyncio.run(two_processes(limits, flags, load, seconds, seed))
        shed = sum(each.status == 429 for each in answers)
        failed = sum(each.status != 200 for each in answers) - shed
        figures = f"{len(answers):9}{shed:6}{failed:16}{refused:9}{os.getloadavg()[0]:14.1f}"
        print(f"{load:4.0%}  {way:12}{figures}", flush=True)


def main():
    parts = {"flood": flood, "virtual": virtual, "processes": processes}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--seconds", type=float, default=60, help="for each row")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if not set(given.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    for name in given.parts or parts:
        parts[name](given.seconds, given.seed)


if __name__ == "__main__":
    main()
