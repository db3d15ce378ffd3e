"""A FastAPI service that shares one rate-limited API between its tenants.

    python docs/examples/tenants.py [--provider URL] [--redis URL]

It prints where it listens. Without --provider it starts a stand-in. Processes that are given the
same --redis share the limits.
"""

import argparse
import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Annotated, Any

import aiohttp
import uvicorn
from fastapi import Body, FastAPI, HTTPException
from provider import Limits, Provider

import issue_runtime as issue

if TYPE_CHECKING:
    from issue_runtime.redis import RedisLimits

MARGIN = 0.05  # We count a request as it leaves, and the provider a little later.
SUMMARY_TOKENS = 40
MAX_PENDING = 8
DEADLINE = 5.0


class ProviderError(Exception):
    """The provider did not give a summary."""


def port_within(limits: Limits, shared: "RedisLimits | None" = None) -> issue.Port:
    span = limits.span * (1 + MARGIN)
    return issue.Port(
        limits.concurrency,
        name="llm",
        rates=[issue.Rate(limits.requests, span), issue.Rate(limits.tokens, span, unit="tokens")],
        per_key=max(limits.concurrency * 3 // 4, 1),
        max_pending=MAX_PENDING,
        shared=shared,
    )


class Service:
    def __init__(self, http: aiohttp.ClientSession, llm: issue.Port) -> None:
        self.http, self.llm = http, llm

    async def summarize(self, tenant: str, text: str) -> str:
        async def work(ctx: issue.Context[object]) -> str:
            answer = await self.ask_provider(text)
            ctx.spent(tokens=answer["tokens"])
            return str(answer["summary"])

        most_tokens = len(text.split()) + SUMMARY_TOKENS
        summary = issue.op(work, port=self.llm, spend={"tokens": most_tokens})
        outcome = await issue.retire({"summary": summary}, key=tenant, deadline=DEADLINE)
        return outcome.value(summary)

    async def ask_provider(self, text: str) -> Any:
        body = {"text": text, "max_tokens": SUMMARY_TOKENS}
        async with self.http.post("/summaries", json=body) as response:
            if seconds := response.headers.get("Retry-After"):
                self.llm.hold(float(seconds))
            if not response.ok:
                raise ProviderError(f"the provider answered {response.status}")
            return await response.json()


def create_app(service: Service) -> FastAPI:
    app = FastAPI()

    # A real service takes the tenant from its authentication, so that nobody can choose a key.
    @app.post("/tenants/{tenant}/summaries")
    async def summarize(tenant: str, text: Annotated[str, Body(embed=True)]) -> dict[str, str]:
        try:
            return {"summary": await service.summarize(tenant, text)}
        except issue.QueueFull:
            raise HTTPException(429, "too many requests wait", {"Retry-After": "1"}) from None
        except issue.ClaimTooLarge:
            raise HTTPException(413, "the text is too long") from None
        except TimeoutError:  # DeadlineExceeded is one.
            raise HTTPException(504, "no summary in time") from None
        except (ProviderError, aiohttp.ClientError):
            raise HTTPException(502, "the provider failed") from None

    @app.get("/load")
    async def load() -> dict[str, object]:
        now = issue.scoreboard({"llm": service.llm})["llm"]
        return {"active": now.active, "pending": now.pending, "waiting_for": now.waiting_for}

    return app


def client_of(url: str) -> aiohttp.ClientSession:
    """Only the port bounds the work, so the connections have no limit."""
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))


@asynccontextmanager
async def serve(app: FastAPI) -> AsyncIterator[tuple[str, asyncio.Task[None]]]:
    """Listen on a free port of loopback. Gives the URL, and a task that ends at Ctrl-C."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", lifespan="off"))
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:  # Named, for asyncio's TCP_NODELAY.
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", serving
        finally:
            while not (server.started or serving.done()):
                await asyncio.sleep(0)
            server.should_exit = True
            await serving


async def main(provider_url: str | None, redis_url: str | None, limits: Limits) -> None:
    shared = None
    if redis_url:
        from issue_runtime.redis import RedisLimits

        shared = RedisLimits(redis_url)
    async with AsyncExitStack() as stack:
        if provider_url is None:
            stand_in = Provider(0, limits, seconds=0.4, flaky=False)
            provider_url = await stack.enter_async_context(stand_in.serve())
        http = await stack.enter_async_context(client_of(provider_url))
        app = create_app(Service(http, port_within(limits, shared)))
        url, serving = await stack.enter_async_context(serve(app))
        print(url, flush=True)
        await asyncio.wait([serving])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve summaries to tenants, on loopback.")
    parser.add_argument("--provider", metavar="URL")
    parser.add_argument("--redis", metavar="URL")
    for limit in ("concurrency", "requests", "tokens"):
        parser.add_argument(f"--{limit}", type=int, default=getattr(Limits, limit), metavar="N")
    given = parser.parse_args()
    limits = Limits(given.concurrency, given.requests, given.tokens)
    try:
        asyncio.run(main(given.provider, given.redis, limits))
    except KeyboardInterrupt:
        parser.exit(130)
