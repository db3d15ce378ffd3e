"""Playing a script faster than life: its limits are hastened, and its traces stretched back."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from issue_sim.errors import InputError
from issue_spec import Trace

T = TypeVar("T")

MIN_SPEED, MAX_SPEED = 1e-3, 1e9

# A trace's other times are instants.
_LENGTHS_OF_TIME = {
    "backoff_ns", "deadline_ns", "launch_ns", "max_backoff_ns", "max_wait_ns", "per_ns",
    "timeout_ns",
}  # fmt: skip


def check_speed(speed: float | None) -> None:
    """Refuse a speed at which the real clock cannot play a script."""
    if speed is not None and not MIN_SPEED <= speed <= MAX_SPEED:
        raise InputError(f"choose from {MIN_SPEED:g} to {MAX_SPEED:,.0f}, not {speed:g}", "--speed")


def hastened(limits: T, speed: float) -> T:
    """Terms, rates or a policy, with every length of time divided by `speed`."""
    if speed == 1:
        return limits
    faster: T = _with_times(limits, lambda _, ns: ns and max(1, round(ns / speed)))
    return faster


def stretched(trace: Trace, speed: float, began_ns: int) -> Trace:
    """The trace in the script's own time, which began at `began_ns` on the real clock.

    Instants are rounded on the clock that all runs share, so that none changes places with another.
    """
    times, over = speed.as_integer_ratio()
    start_ns = trace.started_ns - began_ns
    started_ns = start_ns * times // over

    def stretch(name: str, ns: int) -> int:
        if name in _LENGTHS_OF_TIME:
            return ns and max(1, ns * times // over)
        return (start_ns + ns) * times // over - started_ns

    slower: Trace = _with_times(trace, stretch)
    return replace(slower, started_ns=started_ns)


def _with_times(value: Any, change: Callable[[str, int], int], name: str = "") -> Any:
    """Every time is under a name that ends in `_ns`."""
    if is_dataclass(value) and not isinstance(value, type):
        names = [part.name for part in fields(value)]
        return replace(value, **{n: _with_times(getattr(value, n), change, n) for n in names})
    if isinstance(value, tuple):
        return tuple(_with_times(item, change, name) for item in value)
    if isinstance(value, dict):
        return {key: _with_times(item, change) for key, item in value.items()}
    return change(name, value) if value is not None and name.endswith("_ns") else value
