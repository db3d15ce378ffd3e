"""A busy service on the real runtime and the real clock, which records its runs.

python -m tests.spec.service FILE SEED
"""

import asyncio
import random
import sys
from contextlib import suppress

import anyio

import issue_runtime as issue

RUNS = 20


class Service:
    """It is also its ops' participant and middleware. Every wait is a millisecond or two."""

    def __init__(self, path, seed):
        self.random = random.Random(seed)
        self.recorder = issue.record_to(path)
        rates = [issue.Rate(6, per=0.004), issue.Rate(10, per=0.003, unit="tokens")]
        self.llm = issue.Port(3, name="llm", rates=rates)
        self.db = issue.Port(2, name="db")
        lent = issue.Port.adopt(anyio.CapacityLimiter(2), name="lent")
        self.ports = [self.llm, self.llm, self.db, self.db, issue.Port(1), lent, issue.OPEN]
        self.serves = seed % 2 == 1
        self.api = issue.Port(2, name="api", per_key=1, max_pending=2, rates=self.new_rates())
        self.batch = issue.Batch(self.work_on_all, size=3, max_wait=0.002)
        if self.serves:
            self.ports += [self.api] * 3 + [[self.db, self.api], [self.api, self.llm]]

    def new_rates(self):
        return [issue.Rate(4 + self.random.random(), per=0.004, reserve=0.3)]

    def chance(self, share):
        return self.random.random() < share

    async def linger(self, failing=0.0):
        await asyncio.sleep(self.random.choice([0, 0, 0.001, 0.002]))
        if self.chance(failing):
            raise ConnectionError

    async def prepare(self, *_):
        await self.linger(failing=0.03)

    commit = compensate = before = after = error = cancel = prepare

    async def work(self, ctx, *_):
        if self.chance(0.2):
            await ctx.prepare(self, None)
        await self.linger(failing=0.3 if ctx.label.startswith("flaky") else 0.02)
        if self.chance(0.5):
            ctx.spent(tokens=self.random.choice([0, 0.1, 2, 12]))
        if self.chance(0.2):
            ctx.request(self, None)
        if self.chance(0.06):
            ctx.pause()
        if self.chance(0.06):
            self.llm.hold(0.003)
        if self.chance(0.1):
            self.random.choice([self.llm, self.db]).resize(self.random.randint(1, 4))
        if self.chance(0.5):
            ctx.signal.raise_if_aborted()
        return range(self.random.randint(0, 3))

    async def work_on_all(self, ctx, items):
        await self.linger(failing=0.1)
        return [range(2)] * len(items)

    async def nest(self, ctx, *_):
        self.api.set_rates(self.new_rates())
        await issue.retire(
            {"inner": issue.op(self.prepare, port=issue.OPEN)}, observers=[self.recorder]
        )
        return ()

    def serving_op(self, deps, options):
        """An op with some of the terms of serving, branches, batches and undo."""
        if deps and self.chance(0.5):
            return issue.op(self.batch, deps[0], port=self.api, retry=options.get("retry"))
        extras = {
            "max_wait": 0.003,
            "priority": -1,
            "when": lambda *_: self.chance(0.5),
            "fallback": issue.op(self.work, port=self.db, label="flaky"),
            "always": True,
            "undo": self.prepare,
        }
        options |= {name: value for name, value in extras.items() if self.chance(0.2)}
        return issue.op(self.nest if self.chance(0.1) else self.work, *deps, **options)

    def settings(self):
        pick = self.random.choice
        if not self.serves:
            return {"on_fault": pick(["squash", "squash", "halt"])}
        return {
            "on_fault": pick(["squash", "halt", "cancel", "suspend"]),
            "key": pick("xyz"),
            "deadline": pick([None, None, 0.01]),
            "undo": issue.Undo(parallel=self.chance(0.7), retry=issue.Retry(2), timeout=0.002),
        }

    def graph(self):
        pick, ops = self.random.choice, []
        for _ in range(6):
            port = pick(self.ports)
            options = {
                "port": port,
                "priority": pick([0, 0, 0, 1]),
                "slots": 2 if port is self.llm and self.chance(0.2) else 1,
                "spend": pick([None, {"tokens": 0.7}, {"tokens": 4}]),
                "timeout": 0.002 if self.chance(0.1) else None,
                "middleware": [self] if self.chance(0.1) else [],
            }
            if self.chance(0.4):
                options |= {"label": "flaky", "retry": issue.Retry(3, 0.001, jitter=0.5)}
            deps = [op for op in ops if self.chance(0.2)]
            if deps and self.chance(0.3):
                ops.append(issue.fan_out(self.work, *deps, tolerant=self.chance(0.5), **options))
            elif self.serves:
                ops.append(self.serving_op(deps, options))
            else:
                ops.append(issue.op(self.work, *deps, **options))
        return {str(number): op for number, op in enumerate(ops)}

    async def request(self):
        await asyncio.sleep(self.random.random() * 0.03)
        signal = issue.Signal()
        if self.chance(0.15):
            asyncio.get_running_loop().call_later(0.005, signal.abort)
        with suppress(TimeoutError):
            async with asyncio.timeout(0.005 if self.chance(0.15) else None):
                outcome = await issue.retire(
                    self.graph(),
                    signal=signal,
                    window=self.random.choice([None, None, 2]),
                    observers=[self.recorder],
                    **self.settings(),
                )
            while suspension := outcome.suspension:
                await self.linger()
                outcome = await (issue.abandon if self.chance(0.2) else issue.resume)(suspension)

    async def serve(self):
        await asyncio.gather(*(self.request() for _ in range(RUNS)))


def record(path, seed, run=asyncio.run):
    service = Service(path, seed)
    run(service.serve())
    service.recorder.flush()


if __name__ == "__main__":
    record(sys.argv[1], int(sys.argv[2]))
