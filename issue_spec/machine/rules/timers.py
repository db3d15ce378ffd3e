"""Setting and clearing timers."""

from issue_spec.machine.actions import Act, TimerKind
from issue_spec.machine.records import Port, Run, Step, Timer


def set_timer(
    step: Step, kind: TimerKind, due: int, run: Run, op: int, port: Port | None = None
) -> Timer:
    """Ask the back end for a timer."""
    timer = Timer(kind, due, run, op, port)
    step.actions.append((Act.SET_TIMER, run, timer))
    return timer


def clear_timer(step: Step, timer: Timer | None) -> None:
    """Stop a timer, if it is set."""
    if timer is not None and timer.is_set:
        timer.is_set = False
        step.actions.append((Act.CLEAR_TIMER, timer.run, timer))


def clear_op_timer(step: Step, run: Run, op: int) -> None:
    """Stop an op's wait limit, timeout or backoff. It has one of them at most."""
    clear_timer(step, run.timers.pop(op, None))
