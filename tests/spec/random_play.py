"""Seeded random inputs of every kind for the machine, on a punctual clock or a late one."""

import random
from collections import Counter
from dataclasses import replace

from issue_spec.limits import (
    Autoscale,
    BatchPolicy,
    Enclosing,
    RateLimit,
    RetryPolicy,
    Terms,
    UndoPolicy,
)
from issue_spec.machine import (
    UNDER_WAY,
    Act,
    Graph,
    Labels,
    Phase,
    Port,
    Run,
    Scheduler,
    State,
    inherit,
    snapshot,
    trace_of,
)
from tests.spec.invariants import check_invariants
from tests.spec.loans import Loans

# Each play has the old rules and some of these, as rules meet most when few others get in the way.
THEMES = ("keys", "waits", "rates", "ports", "leases", "branches", "batches", "undo", "nesting")
BATCHES = [BatchPolicy("two", 2, 0), BatchPolicy("three", 3, 2)]
BATCHES += [BatchPolicy("capped", 4, 1, max_spend=(("tokens", 0.7),))]
LONGEST_PLAY = 5000


class RandomPlay:
    """A few runs on shared ports. Times are small, so that ties are common."""

    def __init__(self, seed, clock="virtual", themes=THEMES):
        self.random = random.Random(seed)
        self.clock = clock
        self.scheduler = Scheduler(0)
        self.now = 0
        self.features = self.random.choice([0, 0.1, 0.3, 0.3, 0.5])
        count = min(self.random.choice([0, 1, 1, 2, 2, 3, 4, 9]), len(themes))
        self.themes = self.random.sample(themes, count) if self.features else []
        self.ports = [self.new_port(name) for name in "pqr"] + [Port(None, "open")]
        self.new = [self.new_run() for _ in range(self.random.randint(1, 3 + 2 * bool(count)))]
        self.runs = []
        self.loans = Loans()
        self.calls = []
        self.cancelled = set()
        self.inner = {}
        self.traces = []
        self.acts = Counter()

    def sometimes(self):
        return self.random.random() < self.features

    def often(self, theme, chance=0.4):
        return theme in self.themes and self.random.random() < chance

    # What is played

    def new_rates(self):
        reserve = self.random.choice([0.5, 0.3]) if self.often("rates") else 0.0
        rates = [RateLimit(2, 5, None, reserve), RateLimit(1, 7, "tokens", reserve)]
        rates += [RateLimit(3, self.random.choice([2, 9]))] * self.often("rates")
        if self.often("rates", 0.6):
            rates = [replace(it, burst=self.random.choice([None, 1, 1.5, 3])) for it in rates]
        return [rate for rate in rates if self.sometimes() or self.often("rates")]

    def new_port(self, name):
        pick = self.random.choice
        if (self.sometimes() and self.sometimes()) or self.often("leases", 0.2):
            return Port(2, name, adopted=True)
        largest = 3 if self.often("rates", 0.2) else None
        scaling = Autoscale(
            pick([0, 1]), 3, pick([0, 2]), pick([0, 2]), pick([0, 1]), self.sometimes()
        )
        return Port(
            pick([0, 1, 2] if largest else [1, 1, 2, 3, None]),
            name,
            self.new_rates(),
            per_key=pick([1, 2]) if self.often("keys") else None,
            max_pending=pick([0, 1, 2]) if self.often("waits") else None,
            shared=self.often("leases"),
            largest=largest,
            autoscale=scaling if self.often("batches", 0.2) or self.often("ports", 0.2) else None,
        )

    def new_terms(self, ports):
        pick = self.random.choice
        options = {
            "priority": pick([-1, 1]),
            "slots": pick([2, 2, 3]),
            "spends": True,
            "computes_slots": True,
            "timeout_ns": 2,
            "retry": RetryPolicy(pick([2, 3, 4]), pick([0, 2])),
            "fan_out": pick(["strict", "tolerant"]),
        }
        terms = {name: value for name, value in options.items() if self.sometimes()}
        if self.often("waits"):
            terms["max_wait_ns"] = pick([0, 1, 3])
        terms["conditional"] = self.often("branches", 0.2)
        terms["always"] = self.often("branches", 0.2) and "fan_out" not in terms
        if self.often("batches", 0.7) and len(ports) == 1 and not ports[0].adopted:
            return {**terms, "batch": pick(BATCHES), "slots": 1, "computes_slots": False}
        return {**terms, "undo": self.often("undo")}

    def new_ports(self):
        own = [port for port in self.ports if not port.adopted and not port.shared]
        if self.often("ports", 0.6):
            return self.random.sample(own, min(len(own), self.random.choice([2, 2, 3])))
        return [self.random.choice(self.ports[: 2 if self.often("batches", 0.8) else None])]

    def new_run(self):
        pick, deps, ports, terms, shared = self.random.choice, [], [], [], []

        def add(is_fallback):
            own_ports = self.new_ports()
            own = self.new_terms(own_ports)
            needs = [dep for dep in shared if self.random.random() < 0.25]
            if is_fallback:
                own["always"] = False
            if needs and self.often("branches", 0.2):
                own["after"] = 1
            if "fan_out" not in own and self.often("branches", 0.3):
                own["fallback"] = True
                needs.append(add(is_fallback=True))
            deps.append(needs)
            ports.append(own_ports)
            terms.append(Terms(**own))
            return len(deps) - 1

        for _ in range(self.random.randint(0, 7)):
            shared.append(add(is_fallback=False))
        policies = ["squash", "halt", *["cancel", "suspend"] * ("undo" in self.themes)]
        retry = pick([None, RetryPolicy(2, pick([0, 2]))])
        undo = UndoPolicy(self.random.random() < 0.7, retry, pick([None, 2]))
        return Run(
            Graph(deps, terms),
            [own[0] for own in ports],
            self,
            pick(policies),
            pick([None, None, 1, 2, 3]),
            observed=self.sometimes(),
            key=pick("xyz") if self.often("keys", 0.8) else None,
            deadline_ns=pick([0, 3, 6, 12]) if self.often("waits") else None,
            undo=undo if self.often("undo", 0.7) else None,
            other_ports={op: tuple(own[1:]) for op, own in enumerate(ports) if own[1:]},
        )

    # The machine's questions

    def slots_of(self, op):
        return self.random.choice([1, 1, 1, 2, 2, None])

    def spend_of(self, op):
        return self.random.choice([{"tokens": n} for n in (0, 0.1, 0.3, 0.7, 1, 2)] + [{}, None])

    def is_wanted(self, op):
        return self.random.choice([True, True, True, False, False, None])

    def list_items(self, fan_out):
        return self.random.choice([0, 1, 2, 2, 3, 3, None])

    def gather(self, op):
        pass

    # The play

    def play(self):
        """Every trace given out, in order; a suspended one is extended by a later one."""
        for _ in range(LONGEST_PLAY):
            if not self.new and all(run.phase is Phase.ENDED for run in self.runs):
                return self.traces
            self.now += self.random.choice([0, 0, 0, 1, 2])
            if self.clock == "virtual":
                self.now = min([self.now, *(timer.due for timer in self.loans.timers)])
            moves = list(self.needed_moves())
            assert moves or self.loans.timers, "deadlock: nothing that a back end owes is left"
            if moves := moves + list(self.optional_moves()):
                move, *arguments = self.random.choice(moves)
                move(*arguments)
                self.act()
                check_invariants(self.runs)
                self.loans.check(self.scheduler, self.runs)
        raise AssertionError("the runs never end")

    def needed_moves(self):
        scheduler, now = self.scheduler, self.now
        if self.new:
            yield (self.start,)
        for timer in self.loans.timers:
            if timer.due <= now:
                yield self.fire, timer
        for call in self.calls:
            yield self.answer, call
        for lease in self.loans.asked:
            yield self.grant, lease
        for port in self.ports:
            if port.largest and not port.autoscaler and port.pending and port.slots < port.largest:
                yield scheduler.resize, port, port.slots + 1, now
        for run in self.runs:
            if run.phase is Phase.SUSPENDED:
                yield self.resume, run
            for op, state in enumerate(run.states):
                if state is State.RUNNING and not self.is_waiting(run, op):
                    yield self.work, run, op

    def is_waiting(self, run, op):
        inner = self.inner.get((run, op))
        is_preparing = op in run.ledgers and run.ledgers[op].preparing
        return is_preparing or (inner is not None and inner.phase in UNDER_WAY)

    def optional_moves(self):
        scheduler, now, pick = self.scheduler, self.now, self.random.choice
        for run in self.runs:
            if run.phase is not Phase.ENDED and self.random.random() < 0.03:
                yield scheduler.abort, run, now, self.often("undo") or self.often("batches")
        if self.often("waits", 0.03) or self.often("rates", 0.03):
            yield (self.abort_together,)
        port = pick(self.ports[:3])
        if not port.adopted and self.sometimes() and self.sometimes():
            if not port.autoscaler:
                yield scheduler.resize, port, pick([0, 1, 2] if port.largest else [1, 2, 3]), now
            yield scheduler.hold, port, pick([0, 1, 4]), now
        if not port.adopted and self.often("rates", 0.15):
            yield scheduler.set_rates, port, self.new_rates(), now
        if port.rates and self.often("rates", 0.03):
            yield scheduler.set_headroom, port, pick([0, 0.5, 1]), pick(port.rates).unit, now

    def start(self):
        run = self.new.pop()
        working = [
            (outer, op)
            for outer in self.runs
            for op, state in enumerate(outer.states)
            if state is State.RUNNING and (outer, op) not in self.inner
        ]
        if working and self.often("nesting", 0.8):
            self.nest(run, *self.random.choice(working))
        self.runs.append(run)
        if self.random.random() < 0.02:
            self.scheduler.abort(run, self.now)
        self.scheduler.start(run, self.now)

    def nest(self, run, outer, op):
        self.inner[outer, op] = run
        outer.id = str(self.runs.index(outer))
        run.outer = outer, op
        run.inside = Enclosing(outer.id, self.labels(outer)[op], outer.attempt(op))
        inherit(run, outer, op, self.now)

    def resume(self, run):
        for (outer, op), inner in self.inner.items():
            if inner is run and outer.states[op] is State.RUNNING:
                run.outer = outer, op
        self.inner = {op: it for op, it in self.inner.items() if it is not run or run.outer}
        go_on = self.scheduler.abandon if self.random.random() < 0.25 else self.scheduler.resume
        go_on(run, self.now)

    def abort_together(self):
        self.scheduler.defer_issuing(True, self.now)
        for run in self.runs:
            if run.phase is not Phase.ENDED and self.random.random() < 0.5:
                self.scheduler.abort(run, self.now, self.random.random() < 0.5)
                self.act()
        self.scheduler.defer_issuing(False, self.now)

    def fire(self, timer):
        del self.loans.timers[timer]
        self.scheduler.fire(timer, self.now)

    def grant(self, lease):
        granted = not lease.port.shared or self.random.random() < 0.9
        self.loans.answer(lease, granted)
        (self.scheduler.grant if granted else self.scheduler.deny)(lease, self.now)

    def answer(self, call):
        self.calls.remove(call)
        chance = self.random.random
        ok = chance() < (0.6 if call[1].compensation and call[0].undo else 0.9)
        self.scheduler.called(*call, self.now, ok, retryable=chance() < 0.9, draw=chance())

    def work(self, run, op):
        scheduler, chance, terms = self.scheduler, self.random.random, run.terms[op]
        ledger = run.ledgers.get(op)
        is_risky = terms.retry or terms.fallback or run.on_fault == "suspend"
        if chance() < 0.2 and not terms.batch:
            scheduler.request(run, op)
        elif self.sometimes():
            scheduler.spent(run, op, self.spend_of(op) or {"other": 1}, self.now)
        elif chance() < (0.4 if is_risky or (run, op) in self.cancelled else 0.1):
            self.fail(run, op)
        elif not run.claims[op].work_ended and (terms.undo or chance() < 0.2):
            scheduler.work_ended(run, op, self.now, returned=True)
        elif ledger and ledger.waiting:
            scheduler.prepare(run, op, self.now)
        elif run.has_timed_out(op) or (ledger and ledger.closed):
            self.fail(run, op)
        else:
            scheduler.finish(run, op, self.now, pause=chance() < 0.07 and not terms.batch)

    def fail(self, run, op):
        chance = self.random.random
        if chance() < 0.05:
            self.scheduler.blame(run, op)
        is_told = run.aborted_at is not None and not run.terms[op].always
        is_cancelled = (run, op) in self.cancelled and not run.has_timed_out(op)
        by_stop = (is_told or is_cancelled) and chance() < 0.6
        self.cancelled.discard((run, op))
        self.scheduler.fail(run, op, self.now, by_stop, retryable=chance() < 0.9)

    def labels(self, run):
        return Labels(run, lambda: [chr(97 + op % 26) for op in range(len(run.graph.deps))])

    def act(self):
        self.loans.note(self.scheduler.actions)
        recalled = []
        for act, run, subject in self.scheduler.actions:
            self.acts[act] += 1
            if act in (Act.PREPARE, Act.COMMIT, Act.COMPENSATE):
                self.calls.append((run, subject))
            elif act is Act.CANCEL:
                self.cancelled.update((run, op) for op in subject if not run.has_timed_out(op))
            elif act is Act.END:
                is_recalled = run.status == "succeeded" and self.often("undo", 0.2)
                recalled += [run] * is_recalled
                frozen = snapshot(run)
                self.traces.append(trace_of(frozen, self.labels(frozen), None, self.clock))
        self.scheduler.actions.clear()
        for run in recalled:
            self.scheduler.recall(run, self.now)
            self.act()
