"""Exhaustive search of the machine: every small graph, under everything that can happen to it."""

from collections import Counter
from functools import partial
from itertools import combinations, product

from issue_spec import check_traces
from issue_spec.limits import BatchPolicy, RetryPolicy, Terms, UndoPolicy
from issue_spec.machine import (
    Act,
    Graph,
    Labels,
    Phase,
    Port,
    Run,
    Scheduler,
    State,
    trace_of,
)
from tests.spec.invariants import check_invariants
from tests.spec.loans import Loans

# The sizes of the ports, which the ops take in turn, and the window.
SETTINGS = [
    ((1,), None),
    ((2,), None),
    ((None,), None),
    ((1, 1), None),
    ((None,), 1),
    ((1,), 2),
    ((1, 1), 2),
    ((2,), 3),
]
# What one op may be, in the search of terms.
KINDS = {
    "plain": Terms(),
    "always": Terms(always=True),
    "skipped": Terms(conditional=True),
    "falls back": Terms(fallback=True),
    "batched": Terms(batch=BatchPolicy("pair", 2, 1)),
    "impatient": Terms(max_wait_ns=1, retry=RetryPolicy(2)),
    "undone": Terms(undo=True),
    "on both ports": Terms(),
}
POLICIES = ("squash", "halt", "cancel", "suspend")


def shapes(size):
    """The deps of every DAG of so many ops, in every numbering that puts deps first."""
    pairs = list(combinations(range(size), 2))
    for chosen in product([False, True], repeat=len(pairs)):
        edges = [pair for pair, present in zip(pairs, chosen, strict=True) if present]
        yield [[dep for dep, needer in edges if needer == op] for op in range(size)]


def search(size):
    """Search every graph of so many plain ops, and count what was met."""
    counts = Counter()
    for deps in shapes(size):
        counts["graphs"] += 1
        for (sizes, window), on_fault in product(SETTINGS, POLICIES[:2]):
            _search_one(partial(_plain_run, Graph(deps), sizes, window, on_fault), counts)
    return counts


def search_terms(size):
    """The same with every kind for each op, under every policy. A run is resumed at most once."""
    counts = Counter()
    for deps, kinds in product(shapes(size), product(KINDS, repeat=size)):
        if _has_proper_fallbacks(deps, kinds):
            counts["graphs"] += 1
            for on_fault in POLICIES:
                _search_one(partial(_run_of_kinds, deps, kinds, on_fault), counts)
    return counts


def _plain_run(graph, sizes, window, on_fault):
    ports = [Port(size, f"p{number}") for number, size in enumerate(sizes)]
    return Run(graph, (ports * len(graph.deps))[: len(graph.deps)], None, on_fault, window)


def _has_proper_fallbacks(deps, kinds):
    """B3: a fallback is its op's last dep, serves no other, and is no `always` op."""
    needed = Counter(dep for own in deps for dep in own)
    return all(
        own and needed[own[-1]] == 1 and kinds[own[-1]] != "always"
        for own, kind in zip(deps, kinds, strict=True)
        if kind == "falls back"
    )


def _run_of_kinds(deps, kinds, on_fault):
    p, q = Port(1, "p"), Port(1, "q", per_key=1)
    ports = [q if op == 2 else p for op in range(len(deps))]
    both = [op for op, kind in enumerate(kinds) if kind == "on both ports"]
    others = {op: (p if ports[op] is q else q,) for op in both}
    graph, undo = Graph(deps, [KINDS[kind] for kind in kinds]), UndoPolicy(parallel=True)
    return Run(graph, ports, None, on_fault, key="k", undo=undo, other_ports=others)


def _search_one(new_run, counts):
    """Follow every input from every state. Paths that reach one state go on as one."""
    seen = set()
    paths = [(("start", False),), (("start", True),)]
    while paths:
        path = paths.pop()
        try:
            play = Replay(new_run(), path)
            run = play.run
            counts["steps"] += 1
            if (state := play.state()) in seen:
                continue
            seen.add(state)
            check_invariants([run])
            play.loans.check(play.scheduler, [run])
            if run.phase in (Phase.ENDED, Phase.SUSPENDED):
                counts[run.status] += 1
                labels = Labels(run, "abcdefgh"[: len(run.states)].__iter__)
                assert check_traces([trace_of(run, labels, clock=play.clock)]) == []
            paths += [(*path, move) for move in play.moves()]
        except Exception as error:
            error.add_note(f"{new_run.args}, inputs {path}")
            raise
    counts["states"] += len(seen)


class Replay:
    """A run after some inputs. Any timer may fire next, so with timers the clock is a real one."""

    def __init__(self, run, path):
        self.run, self.scheduler, self.loans, self.calls = run, Scheduler(0), Loans(), []
        self.clock = "virtual" if run.graph.plain else "real"
        run.owner = self
        for now, (move, subject) in enumerate(path):
            self._give(move, subject, now)
            for act, _, entry in self.scheduler.actions:
                if act is Act.COMPENSATE:
                    self.calls.append(entry)
            self.loans.note(self.scheduler.actions)
            self.scheduler.actions.clear()

    def is_wanted(self, op):
        return False

    def gather(self, op):
        pass

    def _give(self, move, subject, now):
        scheduler, run = self.scheduler, self.run
        if move == "start":
            if subject:
                scheduler.abort(run, now)
            scheduler.start(run, now)
        elif move == "fire":
            timer = list(self.loans.timers)[subject]
            del self.loans.timers[timer]
            scheduler.fire(timer, now)
        elif move in ("done", "broke"):
            scheduler.called(run, self.calls.pop(subject), now, ok=move == "done")
        elif subject is None:
            getattr(scheduler, move)(run, now)
        else:
            if move == "finish" and run.terms[subject].undo:
                scheduler.work_ended(run, subject, now, returned=True)
            getattr(scheduler, move)(run, subject, now)

    def moves(self):
        run = self.run
        if run.phase is Phase.ENDED:
            return []
        if run.phase is Phase.SUSPENDED:
            return [("abandon", None), *[("resume", None)] * (len(run.pauses) < 2)]
        running = [op for op, state in enumerate(run.states) if state is State.RUNNING]
        moves = list(product(["finish", "fail"], running))
        moves += product(["fire"], range(len(self.loans.timers)))
        moves += product(["done", "broke"], range(len(self.calls)))
        assert moves, "deadlock: the run has not ended, and nothing of it is under way"
        return moves if run.aborted_at is not None or run.abandoned else [*moves, ("abort", None)]

    def state(self):
        """All that later decisions or the invariants depend on. The record of times is left out."""
        run = self.run
        ports = [
            (it.active, it.pending, [claim.op for claim in it.queue.waiters()])
            for it in run.used_ports
        ]
        counts = run.unsettled, run.admitted, run.running, run.missing
        waiting = sorted(run.held), run.newly_ready, sorted(run.settled)
        ending = run.phase.value, run.stopped and run.stopped.kind, run.aborted_at is None
        states = [state.value for state in run.states]
        failures = sorted(failure.op for failure in run.failures)
        state = [states, ports, counts, waiting, ending, failures]
        if run.key is not None:
            state += [len(run.pauses), run.cancelled_at is None, sorted(run.fell_back_at)]
            state += [sorted(run.failed_attempts.items()), sorted(run.forgiven.items())]
            state += [[(it.kind.value, it.op) for it in self.loans.timers], sorted(run.refusals)]
            for claim in filter(None, run.claims):
                group = claim.group and (claim.group.due, len(claim.group.claims))
                state += [(claim.op, group, claim.insists, claim.at[0].name)]
            state += [[(entry.op, entry.state.value, entry.stage) for entry, _ in run.calls]]
        return str(state)
