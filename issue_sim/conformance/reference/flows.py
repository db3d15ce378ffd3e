"""A flow is a rule that takes several inputs, written as a generator.

To wait, it yields a function, which is handed the way to make the flow go on with a value.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

GoOn = Callable[[Any], None]
Flow = Generator[Callable[[GoOn], object], Any, Any]


def drive(flow: Flow, value: object = None) -> None:
    """Let a flow go on until it waits or ends."""
    try:
        wait = flow.send(value)
    except StopIteration:
        return
    wait(partial(drive, flow))
