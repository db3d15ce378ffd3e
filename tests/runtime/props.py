"""Work, participants and middleware that write down what happens to them."""

from contextlib import asynccontextmanager
from dataclasses import astuple
from types import SimpleNamespace

import anyio

import issue_runtime as issue
from tests.runtime.harness import now, turns


class Boom(Exception):
    pass


def op(work, *deps, port=issue.OPEN, **options):
    return issue.op(work, *deps, port=port, **options)


def nothing(ctx, *values):
    return None


def gives(value):
    return lambda ctx, *values: value


def given(value):
    return op(gives(value))


def raises(error):
    def fail(ctx, *values):
        raise error

    return fail


def pauses(ctx, *values):
    ctx.pause("approval")


async def forever(ctx, *values):
    await anyio.sleep_forever()


def takes(seconds, then=nothing, starts=None):
    """Work that sleeps and then does `then`. It adds its label and time to `starts`."""

    async def work(ctx, *values):
        if starts is not None:
            starts.append((ctx.label, now()))
        await anyio.sleep(seconds)
        return then(ctx, *values)

    return work


def waits_for(event):
    return lambda ctx, *values: event.wait()


def statuses(outcome):
    return {name: settlement.status for name, settlement in outcome.items()}


def board(port):
    return issue.scoreboard({"p": port})["p"]


def load(port):
    """Slots in use, and ops in the queue."""
    shown = board(port)
    return shown.active, shown.pending


def parts(timing):
    """The parts of a timing that are not zero."""
    names = ("blocked", "held", "queue", "run", "backoff")
    rounded = zip(names, (round(part, 6) for part in astuple(timing)), strict=True)
    return {name: part for name, part in rounded if part}


@asynccontextmanager
async def meanwhile(awaitable):
    """Await it beside the block. Afterwards `.result` is what it gave, unless it was cancelled."""
    aside = SimpleNamespace(scope=anyio.CancelScope(), result=None)

    async def wait():
        with aside.scope:
            aside.result = await awaitable

    async with anyio.create_task_group() as group:
        group.start_soon(wait)
        yield aside


class Book:
    """A plain participant. `script` maps a call, as "commit a#0", to what else it then does."""

    def __init__(self, script=()):
        self.script = dict(script)
        self.calls = []
        self.receipts = {}

    def asks(self, *payloads, then=nothing):
        """Work that requests these effects."""

        def work(ctx, *values):
            for payload in payloads or [None]:
                ctx.request(self, payload)
            return then(ctx, *values)

        return work

    def keys(self, method):
        return [call.split()[1] for call in self.calls if call.startswith(method)]

    def assert_closed(self):
        """Every entry was committed and none compensated, or else each was compensated, once."""
        closing = self.keys("compensate") or self.keys("commit")
        assert sorted(closing) == sorted(self.keys("prepare"))

    def _call(self, method, ctx, result):
        call = f"{method} {ctx.label}"
        self.calls.append(call)
        self.script.get(call, nothing)(ctx)
        return result

    def prepare(self, ctx, payload):
        return self._call("prepare", ctx, ("prepared", payload))

    def commit(self, ctx, prepared):
        return self._call("commit", ctx, ("committed", prepared[1]))

    def compensate(self, ctx, prepared, receipt):
        self.receipts[ctx.label] = receipt and receipt.value
        return self._call("compensate", ctx, None)


class SlowBook(Book):
    """An async one. A call takes `seconds`, or two turns, and is written down only as it ends."""

    def __init__(self, script=(), seconds=None):
        super().__init__(script)
        self.seconds = seconds
        self.begun = []

    async def _call(self, method, ctx, result):
        self.begun.append(f"{method} {ctx.label}")
        await (turns(2) if self.seconds is None else anyio.sleep(self.seconds))
        return super()._call(method, ctx, result)


class Layer:
    """Middleware that logs each hook as "before NAME", and then does what `extra` has for it."""

    def __init__(self, name, log, **extra):
        self.name, self.log, self.extra = name, log, extra
        self.told = {}

    def _hook(self, kind, ctx, *news):
        self.log.append(f"{kind} {self.name}")
        self.told[kind] = news
        return self.extra.get(kind, nothing)(ctx)

    def before(self, ctx):
        return self._hook("before", ctx)

    def after(self, ctx, value):
        return self._hook("after", ctx, value)

    def error(self, ctx, error):
        return self._hook("error", ctx, error)

    def cancel(self, ctx, reason):
        return self._hook("cancel", ctx, reason)
