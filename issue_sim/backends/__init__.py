"""Playing a model, on SimPy or on the real runtime. Each is imported only once it is used."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from issue_sim.model import Model
    from issue_spec import Trace

NEVER = 2**31 - 1

_lock = threading.Lock()


def simulate(model: "Model", seed: int = 0, *, traffic: float = 1.0) -> "list[Trace]":
    """One replication on SimPy: a trace per run in order of arrival, the warm-up included."""
    from issue_sim.backends.simulator import play

    return play(model.with_traffic(traffic).script(seed))


def rehearse(
    model: "Model", seed: int = 0, *, speed: float | None = None, traffic: float = 1.0
) -> "list[Trace]":
    """The same replication on the real runtime.

    It runs on a virtual clock or, given a `speed`, on the real one and that many times faster.
    """
    from issue_sim.backends.rehearsal import rehearse_script

    return rehearse_script(model.with_traffic(traffic).script(seed), speed)


@contextmanager
def collected_rarely(every: int = 50_000) -> Iterator[None]:
    """Look for cycles only once in so many new objects, of which long work makes a great many."""
    with _lock:
        before = gc.get_threshold()[0]
        gc.set_threshold(before and max(before, every))  # 0 turns the collector off.
    try:
        yield
    finally:
        with _lock:  # Another thread's block may have begun earlier, and ended since.
            gc.set_threshold(min(before, gc.get_threshold()[0]))
