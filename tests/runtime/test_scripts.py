"""`issue.run` under real signals, and `to_mermaid`."""

import asyncio
import itertools
import signal
import subprocess
import sys

import pytest

import issue_runtime as issue
from tests.runtime.harness import watchdog
from tests.runtime.props import Boom, gives, load, nothing, op, raises

SCRIPT = """
import asyncio, signal, sys, time
import issue_runtime as issue

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.

async def destroy(ctx, name):
    print("destroying", name, flush=True)
    if sys.argv[1] == "hangs":
        await asyncio.sleep(600)
    elif sys.argv[1] == "blocks":
        for _ in range(6_000):  # Python handles a signal that comes just before a sleep after it.
            time.sleep(0.1)

async def stuck(ctx, vm):
    print("ready", flush=True)
    await asyncio.sleep(600)

net = issue.op(lambda ctx: "net-1", port=issue.OPEN, label="net", undo=destroy)
vm = issue.op(lambda ctx, net: "vm-1", net, port=issue.OPEN, label="vm", undo=destroy)
issue.run({"app": issue.op(stuck, vm, port=issue.OPEN)})
"""

needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def start(case):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", SCRIPT, case], **pipes)


@needs_signals
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 143)]
)
def test_m6_a_signal_cancels_the_run_and_undoes_it(number, status):
    with watchdog(), start("works") as child:
        assert child.stdout.readline() == "ready\n"
        child.send_signal(number)
        said, _ = child.communicate()
    assert (said, child.returncode) == ("destroying vm-1\ndestroying net-1\n", status)


@needs_signals
@pytest.mark.parametrize("case", ["hangs", "blocks"])
def test_a_second_signal_says_what_is_waited_for_and_a_third_lists_what_is_left(case):
    said = []
    with watchdog(), start(case) as child:
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGINT:
            if len(said) < 2:
                child.stdout.readline()
            child.send_signal(number)
            lines = 3 if said else 1
            said.append("".join(child.stderr.readline() for _ in range(lines)))
    assert "'vm#0' on 'open': undoing" in said[1]
    assert (said[2].startswith("Not undone: 'net#0', 'vm#0'."), child.returncode) == (True, 130)


@needs_signals
@pytest.mark.pure_python
def test_m6_a_signal_at_any_line_of_an_attempts_end_leaves_no_effect_or_slot():
    def signalled_at(nth):
        lines, made, port = itertools.count(), [], issue.Port(1)

        def trace(frame, event, _):
            if frame.f_code.co_qualname not in ("Attempt.retire", "BatchAttempt._has"):
                return None
            if event == "line" and next(lines) == nth:
                signal.getsignal(signal.SIGTERM)(signal.SIGTERM, frame)
            return trace

        first = op(lambda ctx: made.append(1), undo=lambda ctx, value: made.pop())
        plain = op(nothing, first, port=port)
        batch = issue.Batch(lambda ctx, items: items, size=2, max_wait=9)
        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            issue.run({name: op(batch, plain, port=port) for name in "ab"})
        except SystemExit:
            assert (made, load(port)) == ([], (0, 0))
            return True
        finally:
            sys.settrace(earlier)
        return False

    with watchdog():
        assert len(list(itertools.takewhile(signalled_at, itertools.count()))) > 20


def test_run_gives_the_outcome_and_puts_the_handlers_back():
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    assert issue.run({"a": op(lambda ctx: ctx.opts)}, 7, deadline=60).value("a") == 7
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


def test_run_is_refused_inside_a_loop():
    async def main():
        issue.run({})

    with pytest.raises(issue.IssueError, match="await retire instead"):
        asyncio.run(main())


def test_a_graph_and_its_outcome_are_drawn():
    api = issue.Port(2, name="api")
    names = op(gives([1, 0]), label="list_zones")
    each = issue.fan_out(lambda ctx, n: 1 / n, names, port=api, tolerant=True, label="zone")
    graph = {"dns": op(raises(Boom()), after=[each], fallback=op(nothing, label="spare"))}
    assert issue.to_mermaid(graph).splitlines() == [
        "flowchart TD",
        '    n0["list_zones<br>on open"]',
        '    n1[["zone<br>on api"]]',
        '    n2["spare<br>on open"]',
        '    n3["dns<br>on open"]',
        "    n0 --> n1",
        "    n1 -.-> n3",
        "    n3 -. fallback .-> n2",
    ]
    drawn = issue.to_mermaid(issue.run(graph)).splitlines()
    assert drawn[2] == '    n1[["zone<br>on api<br>retired<br>1 retired<br>1 faulted"]]:::retired'
    assert drawn[5:8] == issue.to_mermaid(graph).splitlines()[5:]


def test_labels_stay_text_in_a_drawing():
    drawn = issue.to_mermaid({'"]\nclick n0 <b>_x_ `é` #1;': op(nothing)})
    text = "#34;#93;#10;click n0 #60;b#62;#95;x#95; #96;é#96; #35;1#59;"
    assert drawn.splitlines()[1:] == [f'    n0["{text}<br>on open"]']


def test_children_that_were_skipped_are_drawn_as_skipped():
    each = issue.fan_out(lambda ctx, n: n, op(gives([1, 0, 0])), port=issue.OPEN, when=bool)
    assert "1 retired<br>2 skipped" in issue.to_mermaid(issue.run({"each": each}))
