"""A stand-in for a document store and a language model's API, served on loopback.

It refuses what breaks its limits, fails now and then, and keeps a log of what it was asked.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import takewhile
from random import Random

from aiohttp import web

PARAGRAPHS = 10
WORDS = ["port", "slot", "queue", "issue", "retire", "fault", "journal", "commit", "rate", "op"]
FAILS = 0.02  # The chance of a 500.
OVERLOADED_AT = 25  # So many requests into each thousand, it answers 503 and asks for a second.


@dataclass(frozen=True)
class Limits:
    """Requests in flight, and requests and tokens in any `span` of seconds. A word is a token."""

    concurrency: int = 8
    requests: int = 150
    tokens: int = 20_000
    span: float = 2.0


@dataclass
class Request:
    """One line of the log. A 429 is charged nothing."""

    text: str
    tokens: int
    arrived: float
    ended: float = math.inf
    status: int = 200


class Provider:
    def __init__(
        self, documents: int, limits: Limits, seconds: float = 0.08, flaky: bool = True
    ) -> None:
        """A summary takes so many `seconds`, give or take half."""
        self.documents = documents
        self.limits = limits
        self._seconds = seconds
        self._flaky = flaky
        self.accepted: list[Request] = []
        self.refused: list[Request] = []
        self._in_flight = 0
        self._times_seen: Counter[str] = Counter()

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[str]:
        """Listen on a free port, and give the URL."""
        app = web.Application()
        app.router.add_get("/documents", self._list)
        app.router.add_get("/documents/{name}", self._fetch)
        app.router.add_post("/summaries", self._summarize)
        runner = web.AppRunner(app)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    async def _list(self, _: web.Request) -> web.Response:
        return web.json_response([f"report-{number}" for number in range(self.documents)])

    async def _fetch(self, http: web.Request) -> web.Response:
        random = Random(http.match_info["name"])
        await asyncio.sleep(0.02)
        lengths = [random.randint(60, 240) for _ in range(PARAGRAPHS)]
        paragraphs = [" ".join(random.choices(WORDS, k=length)) for length in lengths]
        return web.json_response("\n\n".join(paragraphs))

    async def _summarize(self, http: web.Request) -> web.Response:
        body = await http.json()
        text, words = body["text"], body["text"].split()
        summary = words[: min(Random(text).randint(10, 40), body["max_tokens"])]
        request = Request(text, len(words) + len(summary), time.monotonic())
        if self._breaks_a_limit(request):
            self.refused.append(request)
            return _answer(request, 429, retry_after=math.ceil(self.limits.span))
        self.accepted.append(request)
        if self._flaky and len(self.accepted) % 1000 == OVERLOADED_AT:
            return _answer(request, 503, retry_after=1)

        self._times_seen[text] += 1
        random = Random(f"{self._times_seen[text]} {text}")
        self._in_flight += 1
        try:
            await asyncio.sleep(self._seconds * random.uniform(0.5, 1.5))
        finally:
            self._in_flight -= 1
        if self._flaky and random.random() < FAILS:
            return _answer(request, 500)
        return _answer(request, 200, {"summary": " ".join(summary), "tokens": request.tokens})

    def _breaks_a_limit(self, request: Request) -> bool:
        since = request.arrived - self.limits.span
        recent = [request, *takewhile(lambda one: one.arrived > since, reversed(self.accepted))]
        return (
            self._in_flight >= self.limits.concurrency
            or len(recent) > self.limits.requests
            or sum(one.tokens for one in recent) > self.limits.tokens
        )


def _answer(
    request: Request, status: int, body: object = None, retry_after: int = 0
) -> web.Response:
    request.status, request.ended = status, time.monotonic()
    headers = {"Retry-After": str(retry_after)} if retry_after else {}
    return web.json_response(body, status=status, headers=headers)
