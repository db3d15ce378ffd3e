"""Drives the machine by transcript: on each line a time, an input, `|`, and the answer.

A timer is named after its op, port or run: `a` for a backoff or a port's wait, else `a.timeout`,
`a.wait_limit`, `a.batch` or `run.deadline`. A compensation goes by its entry's key, such as `a#0`.
"""

import re

from issue_spec import check_traces
from issue_spec.limits import Enclosing, RateLimit, Terms
from issue_spec.machine import (
    Act,
    Graph,
    Labels,
    Port,
    Run,
    Scheduler,
    TimerKind,
    inherit,
    snapshot,
    trace_of,
)
from tests.spec.invariants import check_invariants
from tests.spec.loans import Loans

VALUES = ("spend", "items", "when", "claim")


class Script:
    """Stands in for one run's user values."""

    def __init__(self, name, labels, options):
        self.name = name
        self.labels = labels
        self.options = options
        self.asked = []

    def slots_of(self, op):
        return self._answer("claim", op, "claim")

    def spend_of(self, op):
        return self._answer("spend", op, "spend")

    def is_wanted(self, op):
        return self._answer("when", op, "when")

    def list_items(self, fan_out):
        return self._answer("list", fan_out, "items")

    def gather(self, op):
        self.asked.append(f"gather {self.labels[op]}")

    def _answer(self, question, op, option):
        label = self.labels[op]
        self.asked.append(f"{question} {label}")
        return (self.options.get(label) or self.options[label.partition("[")[0]])[option]


class Desk:
    """Ports, given as sizes or whole, and the runs on them. Labels are unique across runs."""

    def __init__(self, clock="virtual", **ports):
        self.clock = clock
        self.ports = {
            name: port if isinstance(port, Port) else Port(port, name)
            for name, port in {"open": None, **ports}.items()
        }
        self.scheduler = Scheduler(0)
        self.loans = Loans()
        self.runs = {}
        self.started = []
        self.entries = {}
        self.timers = {}
        self.leases = {}
        self.traces = []

    def add(self, ops, name="run", *, on_fault="squash", window=None, observed=False, **options):
        """Add a run of `ops` such as "a@p b(a)": a on the port p, and b, which needs a, on open.

        "a@p+q" is on two ports. `key`, `deadline_ns` and `undo` are the run's. Each other option
        gives an op's terms, with its `spend`, computed `claim`, `items` or its `when`'s answer.
        """
        settings = {it: options.pop(it) for it in ("key", "deadline_ns", "undo") if it in options}
        labels, deps, ports, terms = [], [], [], []
        for label, names, needs in re.findall(r"(\w+)(?:@([\w+]+))?(?:\((.*?)\))?", ops):
            own = options.get(label, {})
            labels.append(label)
            deps.append([labels.index(dep) for dep in needs.split()])
            ports.append([self.ports[port or "open"] for port in names.split("+")])
            plain = {key: value for key, value in own.items() if key not in VALUES}
            plain["computes_slots"] = "claim" in own
            terms.append(Terms(spends="spend" in own, conditional="when" in own, **plain))
        settings["other_ports"] = {op: tuple(own[1:]) for op, own in enumerate(ports) if own[1:]}
        firsts = [own[0] for own in ports]
        run = Run(Graph(deps, terms), firsts, None, on_fault, window, observed, **settings)
        run.owner = Script(name, Labels(run, labels.__iter__), options)
        self.runs[name] = run
        return self

    def follow(self, transcript):
        """Give each input, and expect just that answer, sound invariants and lawful traces."""
        for line in re.sub(r"\n *\|", "", transcript).strip().splitlines():
            given, _, expected = line.partition("|")
            answer = self.give(given)
            assert answer == expected.strip(), f"{given.strip()} | {answer}"
        ended = {trace.name for trace in self.traces if trace.status != "suspended"}
        complete = all(run.owner.name in ended for run in self.started)
        assert check_traces(self.traces, complete=complete) == []
        return self

    def play(self, inputs):
        """Give inputs, parted by commas, whatever the answers. Return the traces so far."""
        for given in inputs.split(","):
            self.give(given)
        return self.traces

    def give(self, given):
        """One input, and the answer in words."""
        now, verb, *words = given.split()
        said = getattr(self, f"_{verb}")(int(now), *words)
        answer = [said] if said else []
        answer += [self._describe(*action) for action in self.scheduler.actions]
        self.loans.note(self.scheduler.actions)
        self.scheduler.actions.clear()
        if not self.scheduler.issuing_deferred:
            check_invariants(self.started)
        self.loans.check(self.scheduler, self.started)
        return ", ".join(filter(None, answer))

    def find(self, label):
        """An op's run and number."""
        [run] = [run for run in self.runs.values() if label in run.owner.labels.all()]
        return run, run.owner.labels.all().index(label)

    def _name(self, run, op):
        for key, (_, entry) in self.entries.items():
            if entry.compensation == (run, op):
                return key
        return run.owner.labels[op]

    def _describe(self, act, run, subject):
        labels, verb = run.owner and run.owner.labels, act.name.lower()
        if act is Act.END:
            self.traces.append(trace_of(snapshot(run), labels, run.owner.name, self.clock))
            return f"{run.owner.name} {run.status}"
        if act is Act.EXPIRED:
            return f"{run.owner.name} expired"
        if act is Act.SETTLED:
            return f"{labels[subject]} {run.states[subject].name.lower()}"
        if act is Act.EFFECT:
            return f"{labels.key(subject[0])} {subject[1].name.lower()}"
        if act in (Act.PREPARE, Act.COMMIT, Act.COMPENSATE, Act.CANCEL_CALL):
            return f"{verb} {labels.key(subject)}"
        if act is Act.CANCEL:
            return f"cancel {' '.join(labels[op] for op in subject)}"
        if act is Act.ISSUE_BATCH:
            return f"issue {'+'.join(self._name(*op) for op in subject.ops)}"
        if act in (Act.ASK, Act.UNASK, Act.RELEASE):
            name = self._name(subject.run, subject.op)
            self.leases[name] = subject
            return f"{verb} {name}"
        if act in (Act.SET_TIMER, Act.CLEAR_TIMER):
            assert subject.run is run or subject.run not in self.started
            assert run.owner or subject.kind is TimerKind.AUTOSCALE, "a back end needs its owner"
            name = self._timer_name(subject)
            self.timers[name] = subject
            return f"wake {name} at {subject.due}" if act is Act.SET_TIMER else f"clear {name}"
        return f"{verb} {labels[subject]}"

    def _timer_name(self, timer):
        if timer.kind is TimerKind.RATE:
            return timer.port.name
        if timer.kind is TimerKind.AUTOSCALE:
            return f"{timer.port.name}.scale"
        if timer.kind is TimerKind.DEADLINE:
            return f"{timer.run.owner.name}.deadline"
        name = self._name(timer.run, timer.op)
        return name if timer.kind is TimerKind.BACKOFF else f"{name}.{timer.kind.name.lower()}"

    # The inputs

    def _start(self, now, name="run", aborted=None):
        if aborted:
            self._abort(now, name)
        self.scheduler.start(self.runs[name], now)
        self.started.append(self.runs[name])

    def _nest(self, now, name, label):
        """Start a run inside an op."""
        run, (outer, op) = self.runs[name], self.find(label)
        outer.id = outer.owner.name
        run.outer, run.inside = (outer, op), Enclosing(outer.id, label, outer.attempt(op))
        inherit(run, outer, op, now)
        self._start(now, name)

    def _abort(self, now, name="run"):
        self.scheduler.abort(self.runs[name], now)

    def _cancel(self, now, name="run"):
        self.scheduler.abort(self.runs[name], now, cancel=True)

    def _resume(self, now, name="run", aborted=None):
        if aborted:
            self._abort(now, name)
        self.scheduler.resume(self.runs[name], now)

    def _abandon(self, now, name="run"):
        self.scheduler.abandon(self.runs[name], now)

    def _recall(self, now, name="run"):
        self.scheduler.recall(self.runs[name], now)

    def _defer(self, now, state):
        self.scheduler.defer_issuing(state == "on", now)

    def _launch(self, now, label):
        self.scheduler.launched(*self.find(label), now)

    def _returned(self, now, label):
        run, op = self.find(label)
        entry = self.scheduler.work_ended(run, op, now, returned=True)
        return entry and self._keep(run, entry)

    def _raised(self, now, label):
        assert self.scheduler.work_ended(*self.find(label), now, returned=False) is None

    def _finish(self, now, label):
        self.scheduler.finish(*self.find(label), now)

    def _pause(self, now, label):
        self.scheduler.finish(*self.find(label), now, pause=True)

    def _fail(self, now, label, aborted=None):
        self.scheduler.fail(*self.find(label), now, *[True] if aborted else [])

    def _give_up(self, now, name):
        if name in self.entries:
            self.scheduler.called(*self.entries[name], now, ok=False, retryable=False)
        else:
            self.scheduler.fail(*self.find(name), now, retryable=False)

    def _blame(self, _, label):
        return f"{self.scheduler.blame(*self.find(label)).kind} failure"

    def _spent(self, now, label, amount, unit):
        self.scheduler.spent(*self.find(label), {unit: float(amount)}, now)

    def _request(self, _, label):
        run, op = self.find(label)
        return self._keep(run, self.scheduler.request(run, op))

    def _keep(self, run, entry):
        key = run.owner.labels.key(entry)
        self.entries[key] = run, entry
        return key

    def _prepare(self, now, label):
        self.scheduler.prepare(*self.find(label), now)

    def _effect(self, now, label):
        """A request that is prepared on the spot, and at once."""
        key, actions = self._request(now, label), self.scheduler.actions
        self._prepare(now, label)
        self._done(now, key)
        assert (actions.pop(0)[0], actions.pop()[0]) == (Act.PREPARE, Act.PREPARED)
        return key

    def _done(self, now, key):
        self.scheduler.called(*self.entries[key], now, ok=True)

    def _broke(self, now, key):
        self.scheduler.called(*self.entries[key], now, ok=False)

    def _wake(self, now, name):
        self.scheduler.fire(self.timers[name], now)
        self.loans.timers.pop(self.timers[name])
        assert self.timers[name].is_set is False

    def _grant(self, now, name):
        self.scheduler.grant(self.leases[name], now)
        self.loans.answer(self.leases[name], granted=True)

    def _deny(self, now, name):
        self.scheduler.deny(self.leases[name], now)
        self.loans.answer(self.leases[name], granted=False)

    def _resize(self, now, port, slots):
        self.scheduler.resize(self.ports[port], int(slots), now)

    def _hold(self, now, port, duration):
        self.scheduler.hold(self.ports[port], int(duration), now)

    def _headroom(self, now, port, amount, unit=None):
        self.scheduler.set_headroom(self.ports[port], float(amount), unit, now)

    def _full(self, now, port, *keys):
        self.scheduler.set_full_keys(self.ports[port], frozenset(keys), now)

    def _rates(self, now, port, *rates):
        """Each as "limit/span" or "limit/span/unit", and then any ":burst"."""
        self.scheduler.set_rates(self.ports[port], map(_rate, rates), now)


def _rate(text):
    text, _, burst = text.partition(":")
    limit, span, *unit = text.split("/")
    return RateLimit(float(limit), int(span), *unit, burst=float(burst) if burst else None)
