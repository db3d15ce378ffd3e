"""G1 to G5, ops made by hand, and deps by name."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType, SimpleNamespace

import pytest

import issue_runtime as issue
from tests.runtime.harness import now, on_asyncio_loops, on_every_loop, on_virtual_clocks
from tests.runtime.props import Book, Layer, forever, gives, load, nothing, op, pauses


def hand_made(work=nothing, deps=(), **more):
    parts = {"label": None, "port": issue.OPEN, "claimed": False} | more
    return SimpleNamespace(work=work, deps=deps, **parts)


def test_g1_building_runs_nothing_and_needs_a_port():
    ran = []
    issue.op(ran.append, port=issue.OPEN)
    assert ran == []
    with pytest.raises(TypeError, match="port"):
        issue.op(nothing)


@on_every_loop
async def test_g2_a_shared_dep_runs_once_and_an_op_outside_the_run_never():
    ran = []

    def work(ctx, *values):
        ran.append(ctx.label)
        return 1 + sum(values)

    shared = op(work, label="shared")
    op(work, shared, label="outside")
    outcome = await issue.retire({"a": op(work, shared, shared), "b": op(work, shared)})
    assert ran == ["shared", "a", "b"]
    assert {name: one.value for name, one in outcome.items()} == {"a": 3, "b": 2}


@on_every_loop
async def test_g2_an_empty_graph_succeeds():
    outcome = await issue.retire(MappingProxyType({}))
    assert (outcome.status, len(outcome), issue.critical_path(outcome)) == ("succeeded", 0, [])


@on_every_loop
async def test_g3_ops_go_depth_first_as_listed():
    ran = []

    def named(label, *deps):
        return op(lambda ctx, *values: ran.append(ctx.label), *deps, label=label)

    x, y, z = named("x"), named("y"), named("z")
    outcome = await issue.retire({"top": named("top", named("mid", z, x), y), "y": y}, window=1)
    assert ran == list(outcome.trace.ops) == ["z", "x", "mid", "y", "top"]


@on_every_loop
async def test_g4_an_op_is_single_use_and_its_refusal_claims_nothing():
    ran = []
    used, fresh = op(nothing, label="used"), op(ran.append)
    await issue.retire({"a": used})
    with pytest.raises(issue.OpReused, match=r"'used'.*build the graph anew"):
        await issue.retire({"fresh": fresh, "b": op(nothing, used)})
    assert (ran, fresh.claimed) == ([], False)
    assert (await issue.retire({"fresh": fresh})).status == "succeeded"


@on_every_loop
async def test_g4_an_op_is_claimed_while_it_runs_and_when_it_was_squashed():
    async def again(ctx):
        await issue.retire({"again": running})

    running = op(again)
    squashed = op(nothing, running)
    outcome = await issue.retire({"running": running, "squashed": squashed})
    assert isinstance(outcome[running].error, issue.OpReused)
    assert squashed.claimed


class ReadOnly:
    label, deps, port, work = None, (), issue.OPEN, nothing
    claimed = property(lambda self: False)


@pytest.mark.parametrize(
    ("impostor", "advice"),
    [
        (7, r"use op\(\.\.\.\)"),
        (nothing, r"use op\(\.\.\.\)"),
        (SimpleNamespace(label="x", deps=(), work=nothing), "it has no port, claimed"),
        (hand_made(deps={1}), "a sequence or a mapping"),
        (hand_made(port=3), "must be a Port"),
        (hand_made(work=3), "must be a function"),
        (ReadOnly(), "claimed"),
    ],
)
@pytest.mark.parametrize("as_dep", [False, True])
def test_g4_a_value_that_is_no_op_is_refused_before_anything_runs(impostor, advice, as_dep):
    ran = []
    sound = op(ran.append)
    with pytest.raises(issue.NotAnOp, match=advice):
        issue.maybe.retire({"sound": sound, "bad": op(nothing, impostor) if as_dep else impostor})
    assert (ran, sound.claimed) == ([], False)


def test_g4_a_cycle_is_spelled_out():
    egg = hand_made(label="egg")
    egg.deps = [op(nothing, egg, label="hen")]
    with pytest.raises(issue.CycleError, match="egg -> hen -> egg"):
        issue.maybe.retire({"breakfast": op(nothing, egg)})
    assert not egg.claimed


def test_g5_a_label_is_the_ops_own_else_its_key_else_its_functions_name():
    class Job:
        def __call__(self, ctx): ...

    unnamed = [op(nothing), op(partial(partial(nothing))), op(Job()), op(nothing, label="key")]
    twice = op(nothing, *unnamed)
    outcome = issue.maybe.retire({"key": twice, "also": twice, "other": op(nothing, label="own")})
    assert list(outcome.trace.ops) == ["nothing", "nothing~2", "Job", "key", "key~2", "own"]
    assert [one.label for one in outcome.values()] == ["key~2", "key~2", "own"]


@on_every_loop
async def test_a_plain_object_is_an_op():
    @dataclass  # So it has no hash, and equals its twin.
    class Double:
        deps: list = field(default_factory=list)
        label: str | None = None
        port: issue.Port = issue.OPEN
        claimed: bool = False

        async def work(self, ctx, value=1):
            return 2 * value

    first, twin = Double(), Double()
    last = Double([op(lambda ctx, a, b: a + b, first, twin)])
    outcome = await issue.retire({"first": first, "last": last})
    assert (outcome[first].value, outcome[last].value, twin.claimed) == (2, 8, True)
    assert twin not in outcome


@on_virtual_clocks
async def test_a_hand_made_op_has_its_options_as_attributes():
    log = []
    slow = hand_made(forever, timeout=1, retry=issue.Retry(2), middleware=[Layer("m", log)])
    outcome = await issue.retire({"slow": slow, "plain": hand_made(timeout=None, retry=None)})
    assert (type(outcome["slow"].error), now()) == (TimeoutError, 2)
    assert log == ["before m", "error m"] * 2


def test_a_hand_made_op_is_read_once():
    made = hand_made(label="first")
    outcome = issue.maybe.retire({"made": made})
    made.label = "second"
    assert outcome["made"].label == "first"


@on_every_loop
async def test_deps_by_name_follow_those_by_position():
    def line(ctx, *values, **named):
        return values, named

    a, b, c = op(gives("a")), op(gives("b")), op(gives("c"))
    graph = {
        "mixed": op(line, a, deps={"y": c, "x": b}),
        "hand": hand_made(line, deps={"x": a}),
        "each": issue.fan_out(line, op(gives(["a"])), b, deps={"x": c}, port=issue.OPEN),
    }
    outcome = await issue.retire(graph)
    assert outcome["mixed"].value == (("a",), {"x": "b", "y": "c"})
    assert outcome["hand"].value == ((), {"x": "a"})
    assert outcome["each"].value == [(("a", "b"), {"x": "c"})]


@on_every_loop
async def test_the_same_opts_object_reaches_all_work():
    opts, seen = {}, []

    def note(ctx, *values):
        seen.append(ctx.opts)
        return [1]

    book = Book({"prepare a#0": note, "commit a#0": note})
    a = op(book.asks(then=note), middleware=[Layer("m", [], before=note, after=note)])
    pausing = op(pauses, a)
    graph = {"a": a, "each": issue.fan_out(note, op(note, pausing), port=issue.OPEN)}
    await issue.resume((await issue.retire(graph, opts)).suspension)
    await issue.all([1], note, port=issue.OPEN, opts=opts)
    assert [one is opts for one in seen] == [True] * 8


@on_asyncio_loops
async def test_work_may_return_any_awaitable_and_its_result_is_not_awaited_again():
    inner, outer = asyncio.Future(), asyncio.Future()
    asyncio.get_running_loop().call_soon(outer.set_result, inner)
    assert (await issue.retire({"a": op(gives(outer))}))["a"].value is inner


def test_an_outcome_is_a_mapping_by_name_and_by_op():
    hidden = op(gives(1))
    named = op(gives(2), hidden)
    outcome = issue.maybe.retire({"named": named})
    assert outcome[named] is outcome["named"]
    assert dict(outcome) == {"named": outcome[named]}
    assert (outcome.get(hidden), [] in outcome, repr(outcome)) == (
        None,
        False,
        "<Outcome succeeded>",
    )
    assert repr(named) == "<op '<lambda>' on OPEN>"
    with pytest.raises(KeyError):
        outcome["other"]


@pytest.mark.parametrize("size", [3, 50])
async def test_runs_of_one_shape_keep_their_own_names_ports_and_options(size):
    for name, priority in ("a", 1), ("b", 2), ("b", 1):
        ports = [issue.Port(1, name=f"{name}{number}") for number in range(size)]
        ops = [op(gives(port.name), port=port, priority=priority) for port in ports]
        graph = {port.name: one for port, one in zip(ports, ops, strict=True)}
        outcome = await issue.retire(dict(reversed(graph.items())))
        for key, one in graph.items():
            traced = outcome.trace.ops[key]
            assert (outcome.value(key), outcome.value(one), traced.port) == (key, key, key)
            assert traced.priority == priority
        assert (op(nothing) in outcome, "c0" in outcome, [] in outcome) == (False, False, False)
        assert [load(port) for port in ports] == [(0, 0)] * size


async def test_a_long_chain_runs_from_its_last_op_with_no_recursion():
    async def count(ctx, before=0):
        return before + 1

    last = op(count)
    for _ in range(29_999):
        last = op(count, last)
    outcome = await issue.retire({"last": last})
    assert outcome.value(last) == len(issue.critical_path(outcome)) == 30_000
