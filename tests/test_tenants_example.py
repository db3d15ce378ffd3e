"""The tenants example, over real HTTP. The provider is held at a gate, so load breaks nothing."""

import asyncio
import signal
import sys
import tomllib
from contextlib import asynccontextmanager
from importlib import import_module

import pytest

from tests.shared_data import ROOT


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs" / "examples")
    module = import_module("tenants")
    monkeypatch.setattr(module, "DEADLINE", 600)
    return module


@asynccontextmanager
async def serving(example, ours, theirs=None):
    """A client, the provider, and the gate at which calls wait on their way to it."""
    provider, gate = example.Provider(0, theirs or ours, 0, flaky=False), asyncio.Event()

    class Gated(example.Service):
        async def ask_provider(self, text):
            await gate.wait()
            return await super().ask_provider(text)

    async with asyncio.timeout(100), provider.serve() as url, example.client_of(url) as upstream:
        app = example.create_app(Gated(upstream, example.port_within(ours)))
        async with example.serve(app) as (url, _), example.client_of(url) as http:
            yield http, provider, gate


async def ask(http, tenant, text="a b c"):
    async with http.post(f"/tenants/{tenant}/summaries", json={"text": text}) as response:
        return response.status


async def load(http):
    async with http.get("/load") as response:
        return await response.json()


async def test_a_flood_sheds_only_itself_and_a_quiet_tenant_passes_it(example):
    async with serving(example, example.Limits(concurrency=4)) as (http, provider, gate):
        flood = [asyncio.create_task(ask(http, "flood")) for _ in range(20)]
        while sum(call.done() for call in flood) < 20 - 3 - example.MAX_PENDING:
            await asyncio.sleep(0.005)
        assert await load(http) == {"active": 3, "pending": 8, "waiting_for": "key"}
        quiet = asyncio.create_task(ask(http, "quiet"))
        while (await load(http))["active"] < 4:
            pass
        gate.set()
        assert (await quiet, sorted(await asyncio.gather(*flood))) == (200, [200] * 11 + [429] * 9)
    assert (len(provider.accepted), provider.refused) == (12, [])


@pytest.mark.parametrize("limit", [{"requests": 2}, {"tokens": 50}])
async def test_a_request_over_a_rate_waits_here_until_its_deadline(example, limit, monkeypatch):
    async with serving(example, example.Limits(span=3600, **limit)) as (http, provider, gate):
        gate.set()
        assert [await ask(http, tenant) for tenant in "ab"] == [200, 200]
        monkeypatch.setattr(example, "DEADLINE", 0.05)
        assert await ask(http, "c") == 504
    assert (len(provider.accepted), provider.refused) == (2, [])


async def test_a_text_that_can_never_fit_and_a_refusal_have_their_own_statuses(example):
    ours, theirs = example.Limits(tokens=50), example.Limits(tokens=1)
    async with serving(example, ours, theirs) as (http, _, gate):
        gate.set()
        assert [await ask(http, "a", "word " * 11), await ask(http, "a")] == [413, 502]


async def test_it_runs_as_a_script_until_ctrl_c(example):
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(sys.executable, example.__file__, **pipes)
    try:
        async with example.client_of((await process.stdout.readline()).decode().strip()) as http:
            assert await ask(http, "a") == 200
    finally:
        process.send_signal(signal.SIGINT)
        _, errors = await process.communicate()
    assert errors == b""


def test_the_model_has_the_examples_limits(example):
    limits = example.Limits()
    span = f"{limits.span * (1 + example.MARGIN):g}s"
    model = tomllib.loads((ROOT / "models" / "tenants.toml").read_text("utf-8"))
    assert model["ports"]["llm"] == {
        "slots": limits.concurrency,
        "per_key": limits.concurrency * 3 // 4,
        "max_pending": example.MAX_PENDING,
        "rates": [
            {"limit": limits.requests, "per": span},
            {"limit": limits.tokens, "per": span, "unit": "tokens"},
        ],
    }
