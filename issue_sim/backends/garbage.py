"""Long work makes a great many objects, and looking for cycles among them often would slow it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

NEVER = 2**31 - 1


@contextmanager
def collected_rarely(every: int = 50_000) -> Iterator[None]:
    """Collect once in so many new objects. The collector's settings are as they were afterwards."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], every) if thresholds[0] else 0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
