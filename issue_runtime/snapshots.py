"""`snapshot`: what every live op waits for, as data and as a short tree."""

import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from threading import get_ident
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

from issue_runtime.api.options import work_name
from issue_runtime.dispatch.dispatcher import live_runs
from issue_runtime.drivers.jobs import Job
from issue_runtime.drivers.loops import running_loop
from issue_runtime.drivers.tasks import carry
from issue_runtime.engine.executor import LiveRun
from issue_runtime.errors import some_of
from issue_spec import machine
from issue_spec.limits import NS_PER_SECOND
from issue_spec.machine import Entry, Labels, Phase

T = TypeVar("T")

MOST_HOLDERS = 100
MOST_LINES = 8  # Of runs, and of the ops of each, before like ones are grouped and the rest cut.
MOST_TRIES = 5

_OURS = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

_WORDS = {
    "running": "running",
    "undoing": "undoing",
    "committing": "committing",
    "slots": "waiting for a slot",
    "key": "waiting for its key's share of the slots",
    "rate": "waiting for a rate",
    "hold": "waiting for a hold to end",
    "server": "waiting for the shared limits",
    "batch": "waiting for its batch to fill",
    "backoff": "in a backoff",
    "window": "waiting for room in the window",
    "pause": "held by a pause",
    "stalled": "stalled",
    "fallback": "waiting for its fallback",
    "children": "waiting for its children",
    "deps": "waiting for",
}


class Holder(NamedTuple):
    """An op in a slot, with the `number` and key of its run."""

    label: str
    run: int
    key: str | None


@dataclass(frozen=True)
class OpSnapshot:
    """An op that has been in its `state` for so many `seconds`, of which `remaining` may be known.

    `deps` are the ops that it waits for, and `holders` some of those in the slots that it wants.
    Code that is under way is at `line` of `file`, in `function`.
    """

    label: str
    port: str
    state: str
    seconds: float
    attempt: int
    remaining: float | None = None
    deps: tuple[str, ...] = ()
    holders: tuple[Holder, ...] = ()
    function: str | None = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class RunSnapshot:
    """A run, with its `age` in seconds. A run `inside` an op has the `number` of the outer run."""

    number: int
    key: str | None
    age: float
    phase: str
    ops: tuple[OpSnapshot, ...]
    inside: Holder | None = None


@dataclass(frozen=True)
class Snapshot:
    """The live runs, oldest first. Its `str` is a short tree."""

    runs: tuple[RunSnapshot, ...]

    def __str__(self) -> str:
        lines = [f"{len(self.runs):,} live {'run' if len(self.runs) == 1 else 'runs'}"]
        groups = _grouped(self.runs, lambda run: frozenset(map(_kind_of, run.ops)))
        for runs in groups[:MOST_LINES]:
            lines += _run_lines(runs)
        if left := sum(map(len, groups[MOST_LINES:])):
            lines.append(f"and {left:,} more runs")
        return "\n".join(lines)


def snapshot() -> Snapshot:
    """The runs that are under way on this event loop or, if none is running here, on any."""
    reader = _Reader()
    return Snapshot(tuple(map(reader.read, reader.numbers)))


# Reading


class _Reader:
    def __init__(self) -> None:
        loop = running_loop()
        runs = cast(list[LiveRun], live_runs())
        runs = [run for run in runs if loop is None or run.dispatcher.loop in (loop, None)]
        self.numbers: dict[LiveRun, int] = {run: at for at, run in enumerate(runs, 1)}
        # Its own, since those of a run are made on first use, which only the run's thread may do.
        self._labels = {run: Labels(run.spec, run.layout.wanted_labels) for run in runs}
        self._holders: dict[machine.Port, tuple[Holder, ...]] = {}
        self._executing = dict(_executing_jobs())

    def read(self, run: LiveRun) -> RunSnapshot:
        """A signal handler or another thread may find a run in the midst of a change."""
        spec, now, outer = run.spec, run.dispatcher.clock.now(), run.enclosing
        head = self.numbers[run], spec.key, (now - spec.origin) / NS_PER_SECOND
        for _ in range(MOST_TRIES):
            with suppress(Exception):
                inside = None if outer is None else self._holder(outer.spec, outer.op)
                return RunSnapshot(*head, _phase_of(run), tuple(self._ops(run, now)), inside)
        return RunSnapshot(*head, "changing", ())

    def _ops(self, run: LiveRun, now: int) -> Iterator[OpSnapshot]:
        calls = {of: job for of, job in list(run.jobs.items()) if isinstance(of, Entry)}
        undos = {entry.op: job for entry, job in calls.items()}
        for wait in machine.waits_of(run.spec, now):
            op = self._op(run, wait, now)
            if wait.kind == "undoing":
                op = self._located(op, undos.get(wait.op, run.jobs.get(wait.op)))
            elif wait.kind == "running":
                group = run.spec.group_of(wait.op)
                job = run.jobs.get(wait.op) if group is None else group.handle
                op = self._located(op, job, run.layout.nodes[wait.op].work)
            yield op
        for entry, job in calls.items():
            if entry.stage in ("commit", "compensate"):
                yield self._located(_call(run, entry, self._labels[run].key(entry), now), job)

    def _op(self, run: LiveRun, wait: machine.Wait, now: int) -> OpSnapshot:
        labels = self._labels[run]
        return OpSnapshot(
            labels[wait.op],
            wait.port.name,
            wait.kind,
            (now - wait.since) / NS_PER_SECOND,
            run.spec.attempt(wait.op),
            None if wait.until is None else max(wait.until - now, 0) / NS_PER_SECOND,
            tuple([labels[dep] for dep in wait.on]),
            self._holders_of(wait.port) if wait.kind in ("slots", "key") else (),
        )

    def _located(self, op: OpSnapshot, job: object, work: object = None) -> OpSnapshot:
        """With the innermost line of the user's own code, or else the outermost of a library's."""
        frames = self._executing.get(job) or (_frames(job.value) if isinstance(job, Job) else ())
        frames = [frame for frame in frames if not _is_ours(frame)]
        own = [frame for frame in frames if not _is_library(frame.f_code.co_filename)]
        for frame in own[-1:] or frames[:1]:
            function, file = frame.f_code.co_qualname, frame.f_code.co_filename
            return replace(op, function=function, file=file, line=frame.f_lineno)
        return op if work is None else replace(op, function=work_name(work))

    def _holders_of(self, port: machine.Port) -> tuple[Holder, ...]:
        if port not in self._holders:
            holders = (self._holder(*held) for held in machine.holders_of(port)[:MOST_HOLDERS])
            self._holders[port] = tuple(holder for holder in holders if holder is not None)
        return self._holders[port]

    def _holder(self, spec: machine.Run, op: int) -> Holder | None:
        entry = None
        if (undoing := spec.compensation) is not None:
            spec, entry = undoing.of, undoing.entries[op]
        if (run := spec.owner) not in self.numbers:
            return None
        labels = self._labels[run]
        label = labels[op] if entry is None else labels.key(entry)
        return Holder(label, self.numbers[run], spec.key)


def _phase_of(run: LiveRun) -> str:
    if run.spec.phase not in machine.UNDER_WAY:
        return "telling its observers"
    if run.spec.phase is Phase.LIVE:
        return "running" if run.spec.stopped is None else "stopping"
    return "committing" if run.spec.phase is Phase.COMMITTING else "undoing"


def _call(run: LiveRun, entry: Entry, label: str, now: int) -> OpSnapshot:
    """An entry's commit or compensation, labelled by the entry's key."""
    spec, stage = run.spec, entry.stage
    assert stage is not None
    state = "committing" if stage == "commit" else "undoing"
    seconds = (now - spec.origin - spec.calls[entry, stage].began_ns) / NS_PER_SECOND
    return OpSnapshot(label, spec.ports[entry.op].name, state, seconds, entry.attempt)


def _executing_jobs() -> Iterator[tuple[object, list[FrameType]]]:
    """Each job that is on a thread's stack, as when it blocks its loop, with its frames."""
    for thread, innermost in sys._current_frames().items():
        stack: list[FrameType] = []
        for frame, _ in walk_stack(innermost):
            if frame.f_code is carry.__code__:
                # On our own stack, the inner frames may be those of a signal handler.
                yield frame.f_locals["job"], stack[:1] if thread == get_ident() else stack
                break
            if not _is_ours(frame):
                stack.insert(0, frame)


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OURS)


def _is_library(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file


def _frames(awaited: Any) -> Iterator[FrameType]:
    """Those of a task or a coroutine, outermost first, and of any thread that it waits for."""
    awaited = (
        awaited.get_coro() if hasattr(awaited, "get_coro") else getattr(awaited, "coro", awaited)
    )
    thread = None
    while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
        yield frame
        if _is_ours(frame):  # It may be waiting for blocking work.
            thread = getattr(frame.f_locals.get("self"), "thread", thread)
        awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
    stack: list[FrameType] = []
    frame = None if thread is None else sys._current_frames().get(thread)
    while frame is not None and not _is_ours(frame):
        stack.append(frame)
        frame = frame.f_back
    yield from reversed(stack)


# Words


def _grouped(things: Sequence[T], kind_of: Callable[[T], Hashable]) -> list[list[T]]:
    """Each by itself if they are few, and else those of a kind together."""
    if len(things) <= MOST_LINES:
        return [[thing] for thing in things]
    groups: dict[Hashable, list[T]] = {}
    for thing in things:
        groups.setdefault(kind_of(thing), []).append(thing)
    return list(groups.values())


def _kind_of(op: OpSnapshot) -> Hashable:
    return op.state, op.port, op.function, op.line


def _run_lines(runs: list[RunSnapshot]) -> Iterator[str]:
    """The oldest run of a group stands for the rest."""
    run = runs[0]
    head = f"{_run_name(run.number, run.key)}, {_duration(run.age)} old"
    if run.phase != "running":
        head += f", {run.phase}"
    if run.inside is not None:
        head += f", inside {run.inside.label!r:.80} of run {run.inside.run}"
    if runs[1:]:
        keys = list({other.key[:80]: None for other in runs[1:] if other.key is not None})
        head += f", and {len(runs) - 1:,} more like it"
        head += f" (keys {some_of(keys, 3)})" if keys else ""
    yield head
    groups = _grouped(run.ops, _kind_of)
    groups.sort(key=lambda ops: list(_WORDS).index(ops[0].state))
    for ops in groups[:MOST_LINES]:
        yield f"  {_op_line(ops)}"
    if left := sum(map(len, groups[MOST_LINES:])):
        yield f"  and {left:,} more ops"


def _op_line(ops: list[OpSnapshot]) -> str:
    """The op that has been longest in its state stands for the rest."""
    ops = sorted(ops, key=lambda op: -op.seconds)
    op = ops[0]
    line = f"{some_of([each.label[:80] for each in ops], 3)} on {op.port!r:.80}: {_WORDS[op.state]}"
    if op.deps:
        line += f" {some_of([dep[:80] for dep in op.deps], 3)}"
    line += f", for {'up to ' if ops[1:] else ''}{_duration(op.seconds)}"
    if op.remaining is not None:
        line += f", {_duration(op.remaining)} to go"
    if op.attempt > 1:
        line += f", attempt {op.attempt}"
    if op.function is not None:
        place = "" if op.file is None else f" ({os.path.basename(op.file)}:{op.line})"
        line += f", in {op.function}{place}"
    if op.holders:
        named = [f"{one.label!r:.80} of {_run_name(one.run, one.key)}" for one in op.holders[:3]]
        line += f"; held by {', '.join(named)}{' and others' if op.holders[3:] else ''}"
    return line


def _run_name(number: int, key: str | None) -> str:
    return f"run {number}" if key is None else f"run {number} (key {key!r:.80})"


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"
