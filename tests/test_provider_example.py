"""The provider guide's service, through the OpenAI SDK and real HTTP. Gates take time's place."""

import asyncio
import signal
import sys
import time
from contextlib import asynccontextmanager
from email.utils import formatdate
from importlib import import_module

import aiohttp
import pytest
from aiohttp import web

import issue_runtime as issue
from issue_spec import read_traces
from tests.runtime.props import board
from tests.shared_data import ROOT
from tests.test_docs import run

REPLY = 200, "Ports limit ops."


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs" / "examples")
    return import_module("service")


@asynccontextmanager
async def serving(example, llm, quota=None, before=None):
    """A client of the service, and the provider. `before` may delay a request, or answer it."""

    class Provider(example.Provider):
        async def complete(self, request):
            answer = await before() if before else None
            return await super().complete(request) if answer is None else answer

    provider = Provider(quota or example.Quota(seconds=60), seconds=0)
    async with asyncio.timeout(100), provider.serve() as url:
        service = example.Service(url, "unused", llm)
        async with (
            service.client,
            example.serve(example.create_app(service)) as (url, _),
            aiohttp.ClientSession(url) as http,
        ):
            yield http, provider


async def ask(http, path, prompt="a b c"):
    async with http.post(path, json={"prompt": prompt}) as response:
        return response.status, await response.text()


def slow_quota(example, tokens):
    """It holds so many tokens, and all but never refills."""
    return example.Quota(requests=tokens / 10**4, tokens=tokens / 10**4, seconds=60 * 10**4)


@pytest.mark.parametrize("route", ["reply", "stream"])
async def test_a_flood_gets_clean_429s_and_a_quiet_tenant_is_served(example, route):
    gate, llm = asyncio.Event(), example.port_within(example.Quota(seconds=60))
    llm.resize(1)

    async def held():
        await gate.wait()

    async with serving(example, llm, before=held) as (http, provider):
        flood = [asyncio.create_task(ask(http, f"/noisy/{route}")) for _ in range(12)]
        quiet = asyncio.create_task(ask(http, f"/quiet/{route}"))
        while sum(call.done() for call in flood) + board(llm).pending < 12:
            await asyncio.sleep(0.005)
        async with http.get("/debug/runs") as response:
            assert "noisy" in await response.text()
        gate.set()
        answers = await asyncio.gather(*flood)
        assert (await quiet, set(answers)) == (REPLY, {REPLY, (429, "QueueFull")})
    assert [request.status for request in provider.log] == [200] * (answers.count(REPLY) + 1)
    assert board(llm).active == 0


@pytest.mark.parametrize("used_by_others", [0, 103])
async def test_the_provider_refuses_nothing(example, monkeypatch, used_by_others):
    quota = slow_quota(example, 400)
    async with serving(example, example.port_within(quota), quota) as (http, provider):
        monkeypatch.setattr(example, "MAX_WAIT", 0.05)
        provider.tokens.left -= used_by_others
        statuses = [(await ask(http, "/ann/reply"))[0] for _ in range(4)]
        assert (await ask(http, "/ann/reply", "word " * 400))[0] == 413
    served = 2 if used_by_others else 3
    assert statuses == [200] * served + [429] * (4 - served)
    assert [request.status for request in provider.log] == [200] * served


@pytest.mark.parametrize(
    ("status", "code", "tries", "ours"),
    [
        (429, "rate_limit_exceeded", 2, 200),
        (503, None, 2, 200),
        (400, None, 1, 502),
        (429, "insufficient_quota", 1, 429),
    ],
)
async def test_only_the_port_retries_and_it_obeys_retry_after(example, status, code, tries, ours):
    llm, arrivals, issues = example.port_within(example.Quota()), [], []

    async def refuse_once():
        arrivals.append(time.monotonic())
        headers = {"retry-after-ms": "300"}
        refusal = web.json_response({"error": {"code": code}}, status=status, headers=headers)
        return refusal if len(arrivals) == 1 else None

    with issue.observe(lambda event: issues.append(isinstance(event, issue.OpIssued)), port=llm):
        async with serving(example, llm, before=refuse_once) as (http, _):
            assert (await ask(http, "/ann/reply"))[0] == ours
    assert len(arrivals) == sum(issues) == tries
    assert arrivals[-1] - arrivals[0] >= 0.3 * (tries - 1)


async def test_a_stream_that_the_provider_refuses_is_a_clean_429(example):
    llm = example.port_within(example.Quota())
    async with serving(example, llm, slow_quota(example, 50)) as (http, _):
        assert await ask(http, "/ann/stream") == (429, "RateLimitError")
    assert board(llm).active == 0


def test_retry_after_is_read_in_all_its_forms(example):
    def read(seconds, ms=None):
        return example.retry_after(
            {"retry-after": seconds} | ({"retry-after-ms": ms} if ms else {})
        )

    assert [read("2"), read("0.5"), read("2", ms="1500"), read("2", ms="?")] == [2, 0.5, 1.5, 2]
    assert 0 < read(formatdate(time.time() + 100, usegmt=True)) <= 100
    assert [read(text) for text in (formatdate(0, usegmt=True), "soon", "nan", "-1")] == [0] * 4
    assert (read("inf"), example.retry_after({})) == (example.LONGEST_HOLD, 0)


async def test_it_runs_as_a_script_and_records_until_ctrl_c(example, tmp_path):
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    command = sys.executable, example.__file__, "--record", tmp_path / "runs.jsonl"
    process = await asyncio.create_subprocess_exec(*command, **pipes)
    try:
        async with aiohttp.ClientSession(
            (await process.stdout.readline()).decode().strip()
        ) as http:
            assert [await ask(http, "/ann/reply"), await ask(http, "/bob/stream")] == [REPLY] * 2
    finally:
        process.send_signal(signal.SIGINT)
        _, errors = await process.communicate()
    assert errors == b""
    assert [trace.key for trace in read_traces(tmp_path / "runs.jsonl")] == ["ann", "bob"]
    guide = (ROOT / "docs" / "providers.md").read_text("utf-8").splitlines()
    (planning,) = [line for line in guide if line.startswith("issue-sim ")]
    assert "Use ports.llm.rates.1.limit=10000." in run(planning, tmp_path)
