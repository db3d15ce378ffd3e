"""M5 with the libraries that keep state by task, and I4 across a fork.

Libraries that patch asyncio for good get a process of their own.
"""

import asyncio
import sys

import anyio
import pytest
import trio

import issue_runtime as issue
from tests.runtime.harness import on, on_asyncio_loops, printed_by, turns
from tests.runtime.props import op


@on_asyncio_loops
async def test_m5_each_attempt_has_a_task_from_the_loops_factory_named_after_its_op():
    loop, made, seen = asyncio.get_running_loop(), [], []
    inner = loop.get_task_factory() or (
        lambda loop, job, **more: asyncio.Task(job, loop=loop, **more)
    )

    def factory(loop, job, **more):
        made.append(inner(loop, job, **more))
        return made[-1]

    def work(ctx, *values):
        seen.append((asyncio.current_task(), asyncio.current_task().get_name()))
        if len(seen) == 2:
            raise ConnectionError

    loop.set_task_factory(factory)
    await issue.retire({"b": op(work, op(work, label="a"), retry=issue.Retry(2))})
    tasks, names = zip(*seen, strict=True)
    assert (names, len(set(tasks))) == (("a", "b", "b"), 3)
    assert set(tasks) <= set(made)


@on("asyncio")
async def test_m5_a_factory_that_takes_no_context_serves_too():
    asyncio.get_running_loop().set_task_factory(lambda loop, job, name=None: asyncio.Task(job))
    assert (await issue.retire({"a": op(lambda ctx: 1)})).value("a") == 1


@on("trio")
async def test_m5_on_trio_too_a_task_is_named_after_its_op():
    outcome = await issue.retire({"a": op(lambda ctx: trio.lowlevel.current_task().name)})
    assert outcome.value("a") == "a"


def test_m5_sentry_tags_each_event_with_its_own_op():
    pairs = printed_by("""
        import asyncio
        import sentry_sdk
        from sentry_sdk.integrations.asyncio import AsyncioIntegration
        import issue_runtime as issue

        class Nowhere(sentry_sdk.transport.Transport):
            def capture_envelope(self, envelope):
                if event := envelope.get_event():
                    print(event["message"], ",".join(event["tags"]))

        async def work(ctx, number):
            sentry_sdk.set_tag(str(number), "mine")
            await asyncio.sleep(0)
            sentry_sdk.capture_message(str(number))

        async def main():
            sentry_sdk.init(
                "http://key@127.0.0.1/1",
                transport=Nowhere,
                default_integrations=False,
                integrations=[AsyncioIntegration()],
            )
            await issue.all(range(40), work, port=issue.Port(5))

        asyncio.run(main())
    """).split()
    assert pairs[::2] == pairs[1::2] == [str(number) for number in range(40)]


@pytest.mark.parametrize("scope", [lambda task: task, id, asyncio.Task.get_name])
@on("asyncio")
async def test_m5_sqlalchemy_sessions_scoped_by_task_are_not_shared(scope, tmp_path):
    from sqlalchemy import text
    from sqlalchemy.ext import asyncio as orm

    engine, tasks = orm.create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/db"), []
    sessions = orm.async_scoped_session(
        orm.async_sessionmaker(engine), lambda: scope(asyncio.current_task())
    )

    async def work(ctx, number):
        tasks.append(asyncio.current_task())  # Or Python itself would use its `id` again.
        assert await sessions.scalar(text("select :n"), {"n": number}) == number
        await sessions().close()
        return sessions()

    settled = await issue.all(range(10), work, port=issue.Port(2))
    await engine.dispose()
    assert len({one.unwrap() for one in settled}) == 10


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="nest_asyncio is for Python before 3.14")
def test_m5_nest_asyncio_may_be_applied_before_our_import():
    assert (
        printed_by("""
        import asyncio, nest_asyncio
        nest_asyncio.apply(asyncio.new_event_loop())
        import issue_runtime as issue

        async def inner(ctx):
            await asyncio.sleep(0)
            return "nested"

        def outer(ctx):
            return asyncio.run(issue.retire({"in": issue.op(inner, port=issue.OPEN)})).value("in")

        print(asyncio.run(issue.retire({"out": issue.op(outer, port=issue.Port(1))})).value("out"))
    """)
        == "nested\n"
    )


@pytest.mark.skipif(sys.version_info < (3, 14), reason="the call graph came with Python 3.14")
@on("asyncio")
async def test_m5_the_call_graph_shows_an_ops_frames():
    tasks, gate = [], anyio.Event()

    async def waits_here(ctx):
        tasks.append(asyncio.current_task())
        await gate.wait()

    async def looks(ctx):
        await turns(2)
        gate.set()
        return asyncio.format_call_graph(tasks[0])

    outcome = await issue.retire({"a": op(waits_here), "b": op(looks)})
    assert "waits_here" in outcome.value("b")


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_i4_a_child_forked_while_a_thread_has_a_run_on_a_port_starts_clean():
    assert (
        printed_by("""
        import asyncio, os, sys, threading, warnings
        import issue_runtime as issue

        warnings.simplefilter("ignore", DeprecationWarning)
        port, began, end = issue.Port(1), threading.Event(), threading.Event()

        def hold(ctx, value):
            began.set()
            end.wait()

        made = issue.op(lambda ctx: 1, port=port, undo=print)
        graph = {"a": issue.op(hold, made, port=port)}
        thread = threading.Thread(target=lambda: asyncio.run(issue.retire(graph)))
        thread.start()
        began.wait()
        if not os.fork():
            graph = {"b": issue.op(lambda ctx: "child", port=port)}
            print(asyncio.run(issue.retire(graph)).value("b"))
            sys.exit()
        print(os.wait()[1])
        end.set()
    """)
        == "child\n0\n"
    )
