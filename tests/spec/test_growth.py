"""Work grows no faster than the job. It is counted in lines of Python that run, not timed."""

import sys
from collections import deque

import pytest

from issue_spec import check_traces
from issue_spec.limits import Autoscale, BatchPolicy, RateLimit, Terms, UndoPolicy
from issue_spec.machine import (
    Act,
    Graph,
    Labels,
    Phase,
    Port,
    Run,
    Scheduler,
    State,
    oldest_wait,
    trace_of,
)


class Player:
    """Starts all the runs at once, and then answers the machine's actions, oldest first."""

    def __init__(self, runs):
        self.scheduler, self.runs, self.todo = Scheduler(0), runs, deque()

    def spend_of(self, op):
        return {"tokens": 1}

    def gather(self, op):
        pass

    def play(self):
        scheduler, todo = self.scheduler, self.todo
        for run in self.runs:
            run.owner = self
            scheduler.start(run, 0)
        while scheduler.actions or todo:
            todo += scheduler.actions
            scheduler.actions.clear()
            act, run, subject = todo.popleft()
            if act is Act.ISSUE:
                self.work(run, subject)
            elif act is Act.ISSUE_BATCH:
                todo += [(Act.ISSUE, *op) for op in subject.ops]
            elif act is Act.COMPENSATE:
                scheduler.called(run, subject, scheduler.now + 1, ok=True)
            elif act is Act.SET_TIMER and subject.is_set:
                scheduler.fire(subject, max(subject.due, scheduler.now))
        assert all(run.phase is Phase.ENDED for run in self.runs)

    def work(self, run, op):
        now, terms = self.scheduler.now + 1, run.terms[op]
        if run.states[op] is State.RUNNING:
            self.scheduler.work_ended(run, op, now, returned=True)
            (self.scheduler.fail if terms.fallback else self.scheduler.finish)(run, op, now)


def run_of(terms, *ports, deps=None, **settings):
    others = dict.fromkeys(range(len(terms)), ports[1:]) if ports[1:] else {}
    graph = Graph(deps or [()] * len(terms), terms)
    return Run(graph, [ports[0]] * len(terms), None, other_ports=others, **settings)


def many_keys(n):
    port = Port(4, per_key=1, max_pending=n)
    return [run_of([Terms()] * 3, port, key=str(key)) for key in range(n // 3)]


def one_key_floods(n):
    port = Port(4, per_key=2, max_pending=n // 2)
    return [run_of([Terms()], port, key="flood" if key % 8 else str(key)) for key in range(n)]


def many_priorities_under_a_keys_limit(n):
    return [run_of([Terms(priority=op) for op in range(n)], Port(4, per_key=2), key="x")]


def waits_that_end(n):
    port = Port(1)
    return [run_of([Terms(max_wait_ns=n // 2)], port, key=str(key % 5)) for key in range(n)]


def deadlines(n):
    port = Port(1)
    return [run_of([Terms()] * 2, port, deadline_ns=3) for _ in range(n // 2)]


def two_ports_in_both_orders(n):
    p, q = Port(2, "p"), Port(3, "q")
    return [run_of([Terms()], *[(p, q), (q, p), (p,), (q,)][run % 4]) for run in range(n)]


def many_rated_ports(n):
    ports = [Port(1, str(port), [RateLimit(1, 5)]) for port in range(n)]
    return [Run(Graph([()] * n), ports, None)]


def a_large_batch_behind_a_slot(n):
    port = Port(1, "p", [RateLimit(n, 5, "tokens")])
    batched = Terms(batch=BatchPolicy("b", n, 0), spends=True)
    return [run_of([batched], port) for _ in range(n)]


def a_chain_of_fallbacks(n):
    terms = [Terms(), *[Terms(fallback=True)] * (n - 1)]
    return [run_of(terms, Port(1), deps=[(), *[(op,) for op in range(n - 1)]])]


def a_parallel_undo_of_layers(n):
    deps = [tuple(range(max(op // 4 - 1, 0) * 4, op // 4 * 4)) for op in range(n)]
    failing = [Terms(priority=-1, slots=9)]
    terms = [Terms(undo=True)] * n + failing
    return [run_of(terms, Port(2), deps=[*deps, ()], undo=UndoPolicy(parallel=True))]


SHAPES = [
    many_keys,
    one_key_floods,
    many_priorities_under_a_keys_limit,
    waits_that_end,
    deadlines,
    two_ports_in_both_orders,
    many_rated_ports,
    a_large_batch_behind_a_slot,
    a_chain_of_fallbacks,
    a_parallel_undo_of_layers,
]


def lines_run(work):
    count, before = 0, sys.gettrace()

    def note(frame, event, _):
        nonlocal count
        count += 1
        return note

    sys.settrace(note)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def costs(runs):
    playing = lines_run(Player(runs).play)
    traces = [
        trace_of(run, Labels(run, lambda run=run: map(str, range(len(run.states))))) for run in runs
    ]
    return playing, lines_run(lambda: check_traces(traces))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_machine_and_the_laws_keep_in_step_with_many_ops(shape):
    small, large = costs(shape(24)), costs(shape(96))
    assert max(more / less for less, more in zip(small, large, strict=True)) < 5, (small, large)


@pytest.mark.parametrize(
    "change",
    [
        lambda scheduler, port: scheduler.set_rates(port, port.rates, 0),
        lambda scheduler, port: scheduler.resize(port, port.slots - 1, 0),
    ],
    ids=["the same rates", "one slot less"],
)
def test_a_change_that_refuses_no_op_does_not_go_through_the_queue(change):
    def cost(n):
        scheduler, port = Scheduler(0), Port(n, "p", [RateLimit(n, 5)])
        scheduler.start(run_of([Terms()] * 2 * n, port), 0)
        return lines_run(lambda: change(scheduler, port))

    assert cost(96) == cost(24)


def test_k3_shedding_does_not_go_through_the_priorities_that_wait():
    def cost(n):
        scheduler, port = Scheduler(0), Port(1, max_pending=2)
        for priority in range(n):
            scheduler.start(run_of([Terms(priority=priority)], port), 0)
        last = run_of([Terms(priority=n)], port)
        return lines_run(lambda: scheduler.start(last, 0))

    assert cost(96) < 1.1 * cost(24)


def test_an_autoscaler_decides_without_going_through_the_queue():
    def cost(n):
        scheduler, port = Scheduler(0), Port(None, autoscale=Autoscale(0, 1000, startup_ns=5))
        scheduler.start(run_of([Terms()] * n, port), 0)
        return lines_run(lambda: scheduler.fire(port.autoscale_timer, 0))

    assert cost(96) == cost(24)


@pytest.mark.parametrize(
    "ask",
    [
        lambda scheduler, port: oldest_wait(port, 0),
        lambda scheduler, port: scheduler.resize(port, 9, 0),
    ],
    ids=["the longest wait", "the same size"],
)
def test_wide_ops_are_not_gone_through_for_nothing(ask):
    def cost(n):
        scheduler, port = Scheduler(0), Port(9)
        scheduler.start(run_of([Terms(slots=9)] * n, port), 0)
        return lines_run(lambda: ask(scheduler, port))

    assert cost(96) == cost(24)
