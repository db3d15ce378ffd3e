"""Never run: effects, branches, batches and streams, with the mistakes that users make in them."""

from typing import Any, assert_type

import issue_runtime as issue
from issue_runtime import OPEN, Context, EffectContext, Op, Participant, Receipt, Settled, Step


class Cloud: ...


class Keys: ...


class Machines:
    async def prepare(self, ctx: EffectContext[Cloud], name: str) -> int: ...
    async def commit(self, ctx: EffectContext[Cloud], number: int) -> bytes: ...
    def compensate(
        self, ctx: EffectContext[Cloud], number: int, receipt: Receipt[bytes] | None
    ) -> None: ...


class Mail:
    def prepare(self, ctx: EffectContext[object], text: str) -> list[str]: ...
    def commit(self, ctx: EffectContext[object], lines: list[str]) -> None: ...
    def compensate(self, ctx: EffectContext[object], lines: list[str], receipt: object) -> None: ...


class SureOfItsReceipt:
    def prepare(self, ctx: EffectContext[object], name: str) -> int: ...
    def commit(self, ctx: EffectContext[object], number: int) -> bytes: ...
    def compensate(
        self, ctx: EffectContext[object], number: int, receipt: Receipt[bytes]
    ) -> None: ...


class CommitsThePayload:
    def prepare(self, ctx: EffectContext[object], name: str) -> int: ...
    def commit(self, ctx: EffectContext[object], name: str) -> None: ...
    def compensate(self, ctx: EffectContext[object], number: int, receipt: object) -> None: ...


async def effects(ctx: Context[Cloud], other: Context[Keys], anyone: Participant) -> None:
    assert_type(await ctx.prepare(Machines(), "web"), int)
    assert_type(await ctx.prepare(Mail(), "hello"), list[str])
    ctx.request(Machines(), "web")
    ctx.request(anyone, 1.5)
    await ctx.prepare(Machines(), 7)  # wrong
    ctx.request(Mail(), b"hello")  # wrong
    ctx.request(SureOfItsReceipt(), "web")  # wrong
    ctx.request(CommitsThePayload(), "web")  # wrong
    ctx.request(Cloud(), "web")  # wrong
    other.request(Machines(), "web")  # wrong


async def create(ctx: Context[Cloud]) -> int: ...
async def destroy(ctx: EffectContext[Cloud], number: int) -> None: ...
def forget(ctx: EffectContext[Cloud], name: str) -> None: ...
def remove(number: int) -> None: ...
def sign(ctx: Context[Keys]) -> int: ...
def name(ctx: Context[object], number: int) -> str: ...
def names(ctx: Context[object]) -> list[str]: ...
def size(ctx: Context[object], text: str) -> int: ...
def is_long(text: str) -> bool: ...
def tokens(text: str) -> dict[str, float]: ...
def report(ctx: Context[object], made: Settled[int]) -> bool: ...
def report_all(ctx: Context[object], *made: Settled[int]) -> bool: ...
async def embed_many(ctx: Context[Keys], texts: list[str]) -> list[float | Exception]: ...


machine = issue.op(create, port=OPEN)
text = issue.op(name, machine, port=OPEN)
texts = issue.op(names, port=OPEN)


def undos() -> None:
    assert_type(issue.op(create, port=OPEN, undo=destroy), Op[int, Cloud])
    issue.op(create, port=OPEN, undo=lambda ctx, number: number)
    issue.op(create, port=OPEN, undo=issue.in_thread(remove))
    issue.fan_out(size, texts, port=OPEN, undo=destroy)
    issue.op(create, port=OPEN, undo=forget)  # wrong
    issue.op(create, port=OPEN, undo=remove)  # wrong
    issue.op(create, port=OPEN, undo=issue.Undo())  # wrong
    issue.fan_out(size, texts, port=OPEN, undo=forget)  # wrong
    issue.run({"machine": machine}, Cloud(), undo=destroy)  # wrong


def steps() -> None:
    first, second = Step(create, destroy), Step(name, forget)
    assert_type(issue.serial((first, second), port=OPEN), Op[str, Cloud])
    assert_type(issue.serial([first, second], port=OPEN), Op[Any, Cloud])
    Step(lambda ctx, previous: 1, lambda ctx, value: None)
    issue.serial([Step(names), Step(create, destroy)], port=OPEN)
    Step(create, forget)  # wrong
    issue.serial([create], port=OPEN)  # wrong
    issue.op(size, issue.serial((second, first), port=OPEN), port=OPEN)  # wrong
    issue.run({"steps": issue.serial([first], port=OPEN)}, Keys())  # wrong


def branches(flag: bool) -> None:
    perhaps = issue.op(size, text, port=OPEN, when=is_long)
    assert_type(perhaps, Op[int | None, Cloud])
    issue.op(size, text, port=OPEN, when=lambda it: it.isupper(), spend=lambda it: {"n": len(it)})
    issue.op(size, text, port=[OPEN, OPEN], spend=tokens, after=[machine, texts])
    issue.op(size, deps={"text": text}, port=OPEN, when=is_long, spend={"n": 1})
    assert_type(issue.op(create, port=OPEN, fallback=machine), Op[int, Cloud])
    assert_type(issue.op(report, machine, port=OPEN, always=True), Op[bool, Cloud])
    issue.op(report_all, *[machine, machine], port=OPEN, always=True)
    issue.op(report, machine, port=OPEN, always=True, when=lambda made: flag)
    issue.op(names, port=OPEN, after=[machine], always=flag)
    issue.op(lambda ctx, it: 1, deps={"it": text}, port=OPEN)
    issue.op(remove, deps={"number": machine}, port=OPEN)  # wrong
    issue.run({"it": issue.op(embed_one, deps={"text": text}, port=OPEN)}, Cloud())  # wrong
    issue.op(name, perhaps, port=OPEN)  # wrong
    issue.op(name, machine, port=OPEN, when=is_long)  # wrong
    issue.op(name, machine, port=OPEN, when=flag)  # wrong
    issue.op(name, machine, port=OPEN, spend=tokens)  # wrong
    issue.op(name, machine, port=OPEN, always=True)  # wrong
    issue.op(report, machine, port=OPEN)  # wrong
    issue.op(report, text, port=OPEN, always=True)  # wrong
    issue.op(create, port=OPEN, fallback=create)  # wrong
    issue.op(name, issue.op(create, port=OPEN, fallback=text), port=OPEN)  # wrong
    issue.op(create, port=OPEN, after=machine)  # wrong
    issue.run({"late": issue.op(sign, port=OPEN, after=[machine])}, Keys())  # wrong


def fan_outs(flag: bool) -> None:
    issue.fan_out(size, texts, port=OPEN, tolerant=flag)
    assert_type(issue.fan_out(size, texts, port=OPEN, when=is_long), Op[list[int | None], object])
    issue.fan_out(name, texts, port=OPEN, tolerant=flag)  # wrong
    issue.fan_out(size, texts, port=OPEN, when=remove)  # wrong
    issue.fan_out(size, texts, port=OPEN, always=True)  # wrong


def build(doc: str) -> dict[str, Op[object, Keys]]: ...
def embed_one(ctx: Context[Keys], text: str) -> float: ...


async def batches_and_streams(docs: list[str], source: Op[str, object]) -> None:
    embed = issue.Batch(embed_many, size=64, max_wait=0.05)
    assert_type(issue.op(embed_one, source, port=OPEN), Op[float, Keys])
    assert_type(issue.op(embed, source, port=OPEN), Op[float, Keys])
    assert_type(issue.fan_out(embed, texts, port=OPEN), Op[list[float], Keys])
    issue.op(embed, machine, port=OPEN)  # wrong
    issue.op(embed, source, source, port=OPEN)  # wrong
    issue.Batch(embed_one, size=64, max_wait=0.05)  # wrong
    async with issue.stream(docs, build, window=8, opts=Keys()) as results:
        async for doc, outcome in results:
            assert_type(doc, str)
            assert_type(outcome.value(machine), int)
    issue.stream(docs, build, window=8)  # wrong
    issue.stream(docs, build, window=8, opts=Cloud())  # wrong
    issue.stream([1, 2], build, window=8, opts=Keys())  # wrong
    await issue.all(docs, embed_one, port=OPEN, opts=Keys())
    await issue.all(docs, embed_one, port=OPEN)  # wrong
    issue.run({"machine": machine})  # wrong
