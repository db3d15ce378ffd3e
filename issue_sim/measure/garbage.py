"""Long work makes a great many objects, and looking for cycles among them often would slow it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def collected_rarely() -> Iterator[None]:
    """The collector's settings are as they were afterwards."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], _OBJECTS_BETWEEN_COLLECTIONS) if thresholds[0] else 0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
