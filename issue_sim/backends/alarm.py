"""The one kind of SimPy event that we use. It stays Python, since its base class is."""

from typing import Any

import simpy


class Alarm(simpy.Event):
    """A timeout with one callback, which finds what it is about in `subject`.

    A SimPy process would schedule its timeout a step late, and so reorder ties.
    """

    __slots__ = ("callbacks", "env", "subject")

    subject: Any
    _ok = True
    _value = None

    __init__ = object.__init__  # Its maker fills it in, which is far quicker when compiled.

    def cancel(self) -> None:
        """Let it go off with no effect."""
        self.callbacks = []
        self.subject = None
