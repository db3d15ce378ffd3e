"""What to call a function."""

from functools import partial


def work_name(work: object) -> str:
    """The label of an op that has no other (G5)."""
    while isinstance(work, partial):
        work = work.func
    return str(getattr(work, "__name__", type(work).__name__))
