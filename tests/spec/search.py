"""Exhaustive search of the machine: every small graph, under everything that can happen to it."""

from collections import Counter
from itertools import combinations, product

from issue_spec import check_traces
from issue_spec.machine import (
    Graph,
    Labels,
    Phase,
    Port,
    Run,
    Scheduler,
    State,
    check_invariants,
    trace_of,
)
from issue_spec.machine.rules import queues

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


def graphs(size):
    """Every DAG of so many ops, in every numbering that puts deps first."""
    pairs = list(combinations(range(size), 2))
    for chosen in product([False, True], repeat=len(pairs)):
        edges = [pair for pair, present in zip(pairs, chosen, strict=True) if present]
        yield Graph([[dep for dep, needer in edges if needer == op] for op in range(size)])


def search(size):
    """Search every graph of this size, and count what was met."""
    counts = Counter()
    for graph in graphs(size):
        counts["graphs"] += 1
        for (sizes, window), on_fault in product(SETTINGS, ["squash", "halt"]):
            _search_one((graph, sizes, window, on_fault), counts)
    return counts


def _search_one(case, counts):
    """Follow every input from every state. Paths that reach one state go on as one."""
    seen = set()
    paths = [(("start", False),), (("start", True),)]
    while paths:
        path = paths.pop()
        try:
            run = _replay(*case, path)
            counts["steps"] += 1
            if (state := _state(run)) in seen:
                continue
            seen.add(state)
            check_invariants([run])
            if run.phase is Phase.ENDED:
                counts[run.status] += 1
                labels = Labels(run, "abcdefgh"[: len(run.states)].__iter__)
                assert check_traces([trace_of(run, labels)]) == []
            else:
                paths += [(*path, move) for move in _moves(run)]
        except Exception as error:
            error.add_note(f"deps {case[0].deps}, settings {case[1:]}, inputs {path}")
            raise
    counts["states"] += len(seen)


def _moves(run):
    running = [op for op, state in enumerate(run.states) if state is State.RUNNING]
    assert running, "deadlock: the run has not ended, and nothing of it is running"
    moves = list(product(["finish", "fail"], running))
    return moves if run.aborted_at is not None else [*moves, ("abort", None)]


def _replay(graph, sizes, window, on_fault, path):
    ports = [Port(size, f"p{number}") for number, size in enumerate(sizes)]
    run = Run(graph, (ports * len(graph.deps))[: len(graph.deps)], None, on_fault, window)
    scheduler = Scheduler(0)
    if path[0][1]:
        scheduler.abort(run, 0)
    scheduler.start(run, 0)
    for now, (move, op) in enumerate(path[1:], 1):
        if move == "abort":
            scheduler.abort(run, now)
        else:
            getattr(scheduler, move)(run, op, now)
    return run


def _state(run):
    """All that later decisions or the invariants depend on. The record of times is left out."""
    ports = [
        (it.active, it.pending, [place[3] for place in queues.entries(it)]) for it in run.used_ports
    ]
    counts = run.unsettled, run.admitted, run.running, run.missing
    waiting = sorted(run.held), run.newly_ready, sorted(run.settled)
    ending = run.phase.value, run.stopped and run.stopped.kind, run.aborted_at is None
    states = [state.value for state in run.states]
    failures = sorted(failure.op for failure in run.failures)
    return str((states, ports, counts, waiting, ending, failures))
