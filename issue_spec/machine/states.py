"""The machine's words: every state and where it can lead, and every action and its answer."""

from enum import Enum, auto
from typing import Final


class State(Enum):
    """An op."""

    BLOCKED = auto()  # On its deps, or a fan-out on its children. -> READY, settled
    READY = auto()  # Held by the window or a pause. -> QUEUED, settled; a fan-out -> BLOCKED
    QUEUED = auto()  # At a port. -> RUNNING, READY (a pause), SQUASHED, a fault
    RUNNING = auto()  # In its slot. -> RETIRED, UNDOING, BACKOFF, a fault
    UNDOING = auto()  # Compensating a failed attempt, still in its slot. -> BACKOFF, a fault
    BACKOFF = auto()  # Between attempts. -> QUEUED, READY (it ran out in a pause), FAULTED
    # A fault leads to one of the next two, or to FAULTED.
    FALLING_BACK = auto()  # Its fallback is under way. -> RETIRED, FAULTED
    STALLED = auto()  # Until its run is resumed. -> READY, FAULTED
    RETIRED = auto()
    FAULTED = auto()
    SQUASHED = auto()


class EntryState(Enum):
    """A request for an effect, by the last call of its participant that has ended."""

    WAITING = auto()  # -> PREPARED, PREPARE_FAILED, or dropped
    PREPARED = auto()  # In the journal. -> any below but the next
    PREPARE_FAILED = auto()
    COMMITTED = auto()  # -> COMPENSATED, COMPENSATE_FAILED
    COMMIT_FAILED = auto()  # -> likewise
    COMPENSATED = auto()
    COMPENSATE_FAILED = auto()


class Phase(Enum):
    """A run."""

    NEW = auto()  # -> LIVE
    LIVE = auto()  # -> SUSPENDED, COMMITTING, COMPENSATING
    SUSPENDED = auto()  # -> LIVE
    COMMITTING = auto()  # -> COMPENSATING, ENDED
    COMPENSATING = auto()  # -> ENDED
    ENDED = auto()  # -> COMPENSATING, if it is recalled


UNDER_WAY: Final = (Phase.LIVE, Phase.COMMITTING, Phase.COMPENSATING)
UNISSUED: Final = (State.BLOCKED, State.READY, State.QUEUED, State.BACKOFF)
ADMITTED: Final = (State.QUEUED, State.RUNNING, State.UNDOING, State.BACKOFF)
IN_SLOT: Final = (State.RUNNING, State.UNDOING)
SETTLED: Final = (State.RETIRED, State.FAULTED, State.SQUASHED)


class Act(Enum):
    """The kinds of action: each one's subject, and the input that answers it."""

    ISSUE = auto()  # An op: start an attempt. Answer with `finish` or `fail`.
    ISSUE_BATCH = auto()  # A group: start one attempt. Answer likewise for each of its ops.
    CANCEL = auto()  # A list of ops: cancel their work, or that of their groups.
    PREPARE = auto()  # An entry. Answer with `called`.
    PREPARED = auto()  # An op: the answer to `prepare`, once it has no request left to prepare.
    COMMIT = auto()  # An entry. Answer with `called`.
    COMPENSATE = auto()  # An entry. Answer with `called`.
    CANCEL_CALL = auto()  # An entry: its compensation has timed out.
    SET_TIMER = auto()  # A timer. Answer with `fire`, unless it is cleared first.
    CLEAR_TIMER = auto()  # A timer.
    ASK = auto()  # A lease: ask whoever owns the port's slots. Answer with `grant` or `deny`.
    UNASK = auto()  # A lease: stop asking.
    RELEASE = auto()  # A lease: give it back.
    EXPIRED = auto()  # None: news that the run's deadline has aborted it.
    QUEUED = auto()  # An op: news, for an observed run, that it has to wait.
    SETTLED = auto()  # An op: news. Retiring by `finish` is told only to an observed run.
    EFFECT = auto()  # An entry and its new state: news, for an observed run.
    END = auto()  # None: the run has ended, or is suspended.


class TimerKind(Enum):
    """What ends when a timer fires."""

    BACKOFF = auto()  # L6
    RATE = auto()  # A head's wait for its port's rates or hold (L2, L4).
    TIMEOUT = auto()  # L5
    WAIT_LIMIT = auto()  # K4
    DEADLINE = auto()  # K5
    BATCH = auto()  # A group's wait for more ops (B4).
    AUTOSCALE = auto()  # An autoscaler's wait. It is to fire after all else of its instant.
