"""The base of `Port`. It stands apart, as a compiled class could not be subclassed."""

from issue_runtime.dispatch.binding import PortBinding


class BoundPort:
    """All that the engine sees of a `Port`."""

    __slots__ = ("_binding",)

    _binding: PortBinding
