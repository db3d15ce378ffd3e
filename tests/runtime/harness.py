"""Runs an async test on each kind of loop, and fails it if it hangs or leaves a task behind."""

import asyncio
import importlib.util
import inspect
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial, wraps
from textwrap import dedent

import anyio
import pytest
import trio
import trio.testing

import issue_runtime as issue
from tests.shared_data import ROOT

PATIENCE = 60

# For tests that cannot skip half way: in a thread, in another process or with a run suspended.
_has_uvloop = importlib.util.find_spec("uvloop") is not None
UVLOOP = pytest.param("uvloop", marks=pytest.mark.skipif(not _has_uvloop, reason="needs uvloop"))
THREE_LOOPS = ["asyncio", "trio", "uvloop" if _has_uvloop else "asyncio"]


def _on_asyncio(main, loop_factory=None):
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        return runner.run(main())


def _eager_loop():
    if sys.version_info < (3, 12):
        pytest.skip("eager tasks came with Python 3.12")
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


LOOPS = {
    "asyncio": _on_asyncio,
    "eager": lambda main: _on_asyncio(main, _eager_loop),
    "uvloop": lambda main: _on_asyncio(main, pytest.importorskip("uvloop").new_event_loop),
    "trio": trio.run,
    "virtual": issue.testing.run,
    "virtual-trio": lambda main: trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0)),
}


@contextmanager
def watchdog():
    """A run outlasts any cancellation, so only the loop's end gets a test out of a hang."""

    def give_up(*_):
        signal.setitimer(signal.ITIMER_REAL, 1)
        pytest.fail("the test hangs")

    earlier = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, PATIENCE)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def run_on(loop, main):
    async def leaving_no_task():
        before = count_tasks()
        result = await main()
        await turns(3)
        assert count_tasks() <= before, "a task was left behind"
        return result

    with watchdog():
        return LOOPS[loop](leaving_no_task)


def on(*loops):
    def decorate(test):
        @wraps(test)
        def on_loop(*, loop, **fixtures):
            run_on(loop, partial(test, **fixtures))

        names = ["loop", *inspect.signature(test).parameters]
        kind = inspect.Parameter.KEYWORD_ONLY
        on_loop.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in names])
        return pytest.mark.parametrize("loop", loops)(on_loop)

    return decorate


on_every_loop = on("asyncio", "eager", "uvloop", "trio")
on_asyncio_loops = on("asyncio", "eager", "uvloop")
on_a_clock = on("virtual")
on_virtual_clocks = on("virtual", "virtual-trio")


def printed_by(program, *arguments):
    """Runs it in a process of its own, which must end well and complain of nothing."""
    command = [sys.executable, "-c", dedent(program), *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def on_trio():
    return trio.lowlevel.in_trio_run()


def count_tasks():
    if on_trio():
        return trio.lowlevel.current_statistics().tasks_living
    return len(asyncio.all_tasks())


async def turns(count):
    for _ in range(count):
        await anyio.lowlevel.checkpoint()


async def until(condition):
    while not condition():
        await anyio.lowlevel.checkpoint()


def now():
    return round(anyio.current_time(), 6)
