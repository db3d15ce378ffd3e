"""Work that a cancellation cannot cut short."""

from collections.abc import Callable
from typing import Any


class Uncancellable:
    """Work that goes on to its end though it is cancelled, as in a thread (L5)."""

    async def perform(
        self, too_late: Callable[[Any], object] | None, ctx: Any, /, *args: Any, **named: Any
    ) -> Any:
        """Do the work. `too_late` is given what it returns after a cancellation."""
        raise NotImplementedError
