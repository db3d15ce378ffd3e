"""Our own traces as a history: a job for each attempt, and the runs that started inside it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from issue_sim.errors import MAX_RUN_DEPTH, InputError, naming
from issue_sim.formatting import counted
from issue_sim.history.assembling import Job, RecordedRun, deps_first, history_of_runs
from issue_sim.history.records import UNKNOWN, Ending, History, JobDetail, Pool, RunSettings
from issue_sim.inputs.traces import SLACK, PortNames, Recording, end_of, on_one_clock, overfill
from issue_sim.measure import Steps
from issue_sim.model.script import Effect, Try
from issue_spec import Attempt, Call, EffectTrace, OpTrace, PortTrace, Trace
from issue_spec.limits import PLAIN, Enclosing, RetryPolicy, Terms

_ENDINGS = {
    "returned": Ending.FINISHED,
    "failed": Ending.FAILED,
    "timed_out": Ending.TIMED_OUT,
    "aborted": Ending.CANCELLED,
}
_NO_DETAIL = JobDetail()

_Nest = list[Recording]  # a run that is inside no other, and then all inside it, level by level


def history_of_traces(recordings: Iterable[Recording], name: str) -> History:
    """The runs that ended, each once. `name` is for those that have none. Raises `InputError`."""
    every = list(on_one_clock(recordings))
    ended = [each for each in every if each.trace.status != "suspended" and each.trace.ops]
    if not ended:
        raise InputError("every run in these traces is still suspended or has no ops")
    names = PortNames(each.trace for each in ended)
    nests = _nests([each._replace(trace=names.renamed(each.trace)) for each in ended])
    notes = list(_about_left_out(nests, len(every) - len(ended)))
    traces = [each.trace for nest in nests for each in nest]
    if alone := overfill(traces) or _began_apart([nest[0].trace for nest in nests]):
        notes.append("Nothing shows that these runs shared ports, so each is taken to run alone.")
    if len(sets := _sets_of_ports(nests)) > 1:
        notes.append("The runs did not all share one set of ports; the replay is of one set.")
    runs = [run for nest in _one_after_another(sets) for run in _runs(nest, name)]
    try:
        return history_of_runs(name, runs, pools=_pools(traces), alone=alone, notes=tuple(notes))
    except OverflowError:
        raise InputError("a number is too large, so these traces are damaged") from None


def _runs(nest: _Nest, name: str) -> Iterator[RecordedRun]:
    inside, around = defaultdict(list), dict[Enclosing | None, Job]()
    for each in nest[1:]:
        inside[each.trace.inside].append(each.trace)
    for each in nest:
        trace, outer = each.trace, around.get(each.trace.inside)
        with naming(each.title):
            attempts = _Attempts(trace, inside)
        around |= attempts.around
        workload, times = trace.name or ("" if outer else name), (trace.started_ns, trace.wall_ns)
        key, settings = trace.key or "", _settings(trace)
        yield RecordedRun(each.title, workload, attempts.jobs, *times, key, outer, settings)


def _nests(runs: Sequence[Recording]) -> list[_Nest]:
    """Each outermost run with those inside it, in order of starting."""
    ids, nests, inner = {each.trace.id for each in runs}, [], defaultdict(list)
    for each in sorted(runs, key=lambda each: each.trace.started_ns):
        if each.trace.inside and each.trace.inside.run in ids:
            inner[each.trace.inside.run].append(each)
        else:
            nests.append([each])
    for nest in nests:
        level = nest
        for _ in range(MAX_RUN_DEPTH if nest[0].trace.id else 0):
            level = [each for outer in level for each in inner.pop(outer.trace.id or "", ())]
            nest += level
    for left in inner.values():
        cause = f"runs are inside one another, or nested deeper than the limit of {MAX_RUN_DEPTH}"
        raise InputError(cause, left[0].title)
    return nests


def _about_left_out(nests: Sequence[_Nest], skipped: int) -> Iterator[str]:
    if skipped:
        yield f"Left out: {counted(skipped, 'run')} still suspended or with no ops."
    ports = [port for nest in nests for each in nest for port in each.trace.ports.values()]
    if any(port.changes for port in ports):
        yield "Left out: the resizing and holding of ports, and new rates, during runs."
    if any(port.adopted for port in ports):
        yield "Left out: other code's use of an adopted limiter."
    if orphans := sum(nest[0].trace.inside is not None for nest in nests):
        yield f"Taken to arrive alone: {counted(orphans, 'run')} inside unrecorded ones."


def _began_apart(traces: Sequence[Trace]) -> bool:
    """Runs that all start at 0 and never wait may be a burst, but more likely ran apart."""
    visits = (visit for trace in traces for op in trace.ops.values() for visit in op.attempts)
    all_at_zero = len(traces) > 1 and not any(trace.started_ns for trace in traces)
    return all_at_zero and all(visit.issued_ns in (None, visit.queued_ns) for visit in visits)


def _sets_of_ports(nests: list[_Nest]) -> list[list[_Nest]]:
    """The users of each set, if namesake ports served at once, as they do in two processes."""
    sets: list[list[_Nest]] = []
    users_of: dict[object, list[_Nest]] = {}
    spans: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    for nest in nests:
        ports = (item for each in nest for item in each.trace.ports.items())
        limits = sorted((name, p.id) for name, p in ports if p.id and (p.slots or p.rates))
        for name, id in limits:
            begin, end = spans[name].get(id, (nest[0].trace.started_ns, 0))
            spans[name][id] = begin, max(end, end_of(nest[0].trace))
        keys: Sequence[object] = limits or [None]
        if not (users := next(filter(None, map(users_of.get, keys)), None)):
            sets.append(users := [])
        users.append(nest)
        users_of |= dict.fromkeys(keys, users)
    in_service = (np.array([(*x, 1) for x in each.values()]).T for each in spans.values())
    at_once = any(Steps.of_spans(*each).share_above(1) > SLACK for each in in_service)
    return sets if at_once else [nests]


def _one_after_another(sets: Sequence[Sequence[_Nest]]) -> Iterator[_Nest]:
    """Each set of ports comes into service when the one before has left it."""
    now = sets[0][0][0].trace.started_ns
    for nests in sets:
        shift = now - nests[0][0].trace.started_ns
        yield from ([each.moved(shift) for each in nest] if shift else nest for nest in nests)
        now = shift + max(end_of(nest[0].trace) for nest in nests)


def _pools(traces: Sequence[Trace]) -> dict[str, Pool]:
    """A pool for each port, as the last run found it."""
    ports = [item for trace in traces for item in trace.ports.items()]
    disturbed = {name for name, port in ports if port.changes or port.adopted or port.shared}
    return {
        name: Pool(
            _size(port),
            exact=True,
            disturbed=name in disturbed,
            rates=port.rates,
            per_key=port.per_key,
            max_pending=port.max_pending,
        )
        for name, port in dict(ports).items()
    }


def _size(port: PortTrace) -> int | None:
    """The slots of a port. If the run found it with none, the most that it is known to have had."""
    slots = port.largest or port.slots
    return max([1, *(change.slots or 0 for change in port.changes)]) if slots == 0 else slots


def _settings(trace: Trace) -> RunSettings:
    pauses = [
        max(0, pause.ended_ns - pause.suspended_ns)
        for pause in trace.pauses
        if pause.ended_ns is not None and pause.suspended_ns is not None
    ]
    abandoned = trace.status == "abandoned"
    stalls = max(len(op.stalled_ns) for op in trace.ops.values())
    # A deadline, or the end of an outer run, aborts a run in the replay too.
    by_outer = trace.inside is not None and trace.cancelled_ns == trace.aborted_ns
    aborted = trace.aborted_ns is not None and not (trace.expired or by_outer)
    return RunSettings(
        trace.on_fault,
        trace.window,
        trace.deadline_ns,
        trace.undo,
        max(0, trace.aborted_ns or 0) if aborted else None,
        sum(pauses) // max(1, len(pauses)),
        "abandon" if abandoned and not stalls else "resume",
        max(0, stalls - abandoned),
        trace.status == "succeeded",
    )


@lru_cache(maxsize=1_024)
def _shared_terms(**fields: Any) -> Terms:
    """One object for all that are equal."""
    return PLAIN if (terms := Terms(**fields)) == PLAIN else terms


def _terms(op: OpTrace) -> Terms:
    """The op's terms, but for its claim, priority and spending, which a job's columns hold."""
    return _shared_terms(
        timeout_ns=op.timeout_ns,
        retry=op.retry,
        fan_out=op.fan_out,
        max_wait_ns=op.max_wait_ns,
        batch=op.batch,
        after=len(op.after),
        conditional=op.conditional,
        always=op.always,
        fallback=op.fallback is not None,
        undo=op.undo,
    )


class _Attempts:
    """The `jobs` of one trace's ops, and those of them that are `around` other runs."""

    def __init__(self, trace: Trace, inside: Mapping[Enclosing | None, list[Trace]]) -> None:
        self._trace, self._inside, self._stopped_ns = trace, inside, _stopped_ns(trace)
        self._effects: dict[tuple[str, int], list[EffectTrace]] = defaultdict(list)
        for effect in trace.effects:
            self._effects[effect.op, effect.attempt].append(effect)
        self._not_needed = {op.fallback for op in trace.ops.values() if op.fell_back_ns is None}
        self._children: dict[str | None, list[str]] = {None: []}
        for label, op in sorted(trace.ops.items(), key=lambda item: item[1].index or 0):
            self._children.setdefault(op.parent, []).append(label)
        self.jobs, self.around = list[Job](), dict[Enclosing | None, Job]()
        firsts: dict[str, Job] = {}
        for label in deps_first(self._children[None], self._needs):
            job = firsts[label] = self._add(label)
            job.deps = [firsts[dep] for dep in self._needs(label)]
            for child in self._children.get(label, ()):
                self._add(child, job)

    def _needs(self, label: str) -> list[str]:
        """A fan-out's deps end with its children, which are left out here."""
        ops = self._trace.ops
        deps = [dep for dep in (*ops[label].deps, ops[label].fallback) if dep is not None]
        return [dep for dep in deps if dep in ops and ops[dep].parent is None]

    def _add(self, label: str, parent: Job | None = None) -> Job:
        """Add at least one job for this op, and return the first."""
        op = self._trace.ops[label]
        asked = op.attempts or op.refused or (op.skipped and label not in self._not_needed)
        wanted = not op.skipped if op.conditional and asked else None
        common = JobDetail(_terms(op), wanted=wanted, pauses=op.pauses)
        jobs = [self._attempt(label, *each, common) for each in enumerate(_issued(op), 1)]
        settled = UNKNOWN if op.settled_ns is None else self._trace.started_ns + op.settled_ns
        if op.refusal in ("queue_full", "wait_too_long"):
            jobs.append(Job(label, op.port, ending=Ending.GAVE_UP, ended=settled, detail=common))
        elif op.refused:  # Such as a computed spend that raised.
            detail = common._replace(retried=False)
            jobs.append(Job(label, op.port, ending=Ending.FAILED, detail=detail))
        elif not jobs:
            reached = op.status == "retired" or label in self._children
            had_none = reached and (op.fan_out or wanted is False)
            ending = Ending.NO_WORK if had_none else Ending.NOT_REACHED
            jobs.append(Job(label, op.port, ending=ending, ended=settled, detail=common))
        for before, job in zip([None, *jobs], jobs, strict=False):
            job.claim, job.priority, job.spend = op.slots, op.priority, op.spend
            job.pool_size, job.other_pools = _size(self._trace.ports[op.port]) or 0, op.other_ports
            job.parent, job.retry_of = parent, before
        if not parent and jobs[0].ending == Ending.FINISHED and jobs[0].detail == _NO_DETAIL:
            jobs[0].detail = None
        self.jobs += jobs
        return jobs[0]

    def _attempt(self, label: str, number: int, visit: Attempt, detail: JobDetail) -> Job:
        op, origin = self._trace.ops[label], self._trace.started_ns
        job = Job(label, op.port, ending=_ENDINGS[visit.ending], queued=origin + visit.queued_ns)
        job.started, job.ended = origin + (visit.issued_ns or 0), origin + visit.ended_ns
        work_ns, effects = job.ended - job.started, self._effects.get((label, number), ())
        for effect in effects:
            work_ns -= _length(effect.prepare)
            work_ns -= _length(effect.compensate) if effect.undone else 0
        if visit.ending != "returned" or effects or visit.group or visit.corrections:
            attempts_left = op.retry is not None and number < op.retry.attempts
            went_on = op.always or visit.ended_ns < self._stopped_ns
            could_retry = visit.ending in ("failed", "timed_out") and attempts_left and went_on
            retried = visit.backoff_until_ns is not None
            detail = detail._replace(
                retried=retried if retried or could_retry else None,
                jitter=_jitter(op.retry, number, visit),
                effects=tuple(_effect(effect) for effect in effects if not effect.is_undo),
                undo=next((_effect(effect) for effect in effects if effect.is_undo), None),
                batch_size=visit.group.size if visit.group else 0,
                leads=visit.group.leads if visit.group else True,
                used={u: n for each in visit.corrections for u, n in each.spend.items()} or None,
            )
        place = Enclosing(self._trace.id, label, number) if self._trace.id else None
        if inner := self._inside.get(place):
            work_ns -= _time_inside(inner, job.started, job.started + work_ns)
            detail, self.around[place] = _around(detail, inner, visit.ending == "returned"), job
        job.duration, job.detail = max(0, work_ns), detail
        return job


def _issued(op: OpTrace) -> list[Attempt]:
    """The attempts that were issued. An op with only the required keys is taken to have had one."""
    if op.attempts or op.issued_ns is None or op.settled_ns is None:
        return [a for a in op.attempts if a.issued_ns is not None and a.ending in _ENDINGS]
    visit = Attempt(op.ready_ns or 0, op.issued_ns, op.settled_ns, "returned")
    return [visit if op.status == "retired" else replace(visit, ending="failed")]


def _stopped_ns(trace: Trace) -> float:
    """From this time on, nothing could be retried (L6)."""
    stops = [] if trace.aborted_ns is None else [trace.aborted_ns]
    if trace.on_fault in ("halt", "cancel"):
        blamed = (trace.ops[each.label] for each in trace.failures if each.label in trace.ops)
        stops += (op.settled_ns + 1 for op in blamed if op.settled_ns is not None)
    return min(stops, default=float("inf"))


def _jitter(retry: RetryPolicy | None, number: int, visit: Attempt) -> float:
    """The draw that gave the recorded backoff."""
    if not retry or not retry.jitter or visit.backoff_until_ns is None:
        return 0.0
    cut = 1 - (visit.backoff_until_ns - visit.ended_ns) / max(1, retry.wait_ns(number, 0))
    return min(1.0, max(0.0, cut / retry.jitter))


def _effect(effect: EffectTrace) -> Effect:
    undoing = [
        Try(max(0, each.ended_ns - each.issued_ns), each.ending != "returned")
        for each in effect.undo_attempts
        if each.issued_ns is not None
    ]
    if effect.compensate and not undoing:
        undoing = [Try(_length(effect.compensate), not effect.compensate.ok)]
    played = Effect(_length(effect.prepare), _length(effect.commit), compensations=tuple(undoing))
    if not effect.prepare.ok:
        return played._replace(fails="prepare")
    return played._replace(fails="commit") if effect.commit and not effect.commit.ok else played


def _length(call: Call | None) -> int:
    return max(0, call.ended_ns - call.began_ns) if call else 0


def _time_inside(runs: Iterable[Trace], begin: int, end: int) -> int:
    """For how much of this span at least one of the runs was under way."""
    total = 0
    for run in runs:
        since = max(begin, run.started_ns)
        begin = max(begin, min(end, end_of(run)))
        total += max(0, begin - since)
    return total


def _around(detail: JobDetail, runs: Sequence[Trace], returned: bool) -> JobDetail:
    """With how the runs inside an attempt followed one another."""
    # A little is taken off each end, since a run's start and end are read on two clocks.
    spans = [(run.started_ns, run.started_ns + run.wall_ns * 99 // 100) for run in runs]
    changes = sorted(edge for begin, end in spans for edge in ((begin, 1), (end, -1)))
    window = max([1, *accumulate(change for _, change in changes)])
    all_ended = accumulate((end for _, end in spans), max)
    ordered = all(span[0] >= end for span, end in zip(spans[window:], all_ended, strict=False))
    tolerant = returned and any(run.status != "succeeded" for run in runs)
    return detail._replace(window=window, ordered=ordered, tolerant=tolerant)
