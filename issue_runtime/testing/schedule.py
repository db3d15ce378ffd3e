"""The schedule of one case: the choices that are made in it, and the steps that they lead to."""

from collections import Counter
from collections.abc import Callable, Mapping
from random import Random
from typing import NamedTuple

from issue_spec.limits import NS_PER_SECOND

# The choices that are not 0, by the name of their point. They are all that a replay needs.
Picks = Mapping[str, int]

MOST_STEPS_SHOWN = 100


class Point(NamedTuple):
    """A place with `width` ways to go on. Way 0 is the one that an undisturbed run takes.

    `injected` and `steps` count what came before it, and `past` is a digest of all that.
    """

    name: str
    width: int
    choice: int
    injected: int
    steps: int
    past: int


class Step(NamedTuple):
    """Something that happened. It is `chosen` if an undisturbed run would have gone otherwise."""

    at_ns: int
    text: str
    chosen: bool


class Injections(NamedTuple):
    """The `most` that one case may have, and the names of those that none may."""

    most: int
    is_skipped: Callable[[str], object]


class Schedule:
    """Follows `picks`. Past the first `fixed` points, `random` draws the order instead."""

    def __init__(
        self, picks: Picks, injections: Injections, random: Random | None = None, fixed: int = 0
    ) -> None:
        self._picks = picks
        self._injections = injections
        self._random = random
        self._fixed = fixed
        self._past = 0
        self._names = Counter[str]()
        self._undo_has_failed = False
        self.injected = 0
        self.held: dict[str, int] = {}
        self.points: list[Point] = []
        self.steps: list[Step] = []

    def order(self, name: str, width: int) -> int:
        """Which of so many waits ends next."""
        if width == 1:
            return 0
        name = self._numbered(name)
        if self._random is not None and len(self.points) >= self._fixed:
            return self._choose(name, width, self._random.randrange(width))
        choice = self._picks.get(name, 0)
        return self._choose(name, width, choice if choice < width else 0)

    def injects(self, name: str, in_undo: bool = False) -> bool:
        """Whether this fault, timeout, abort, cancellation or abandonment happens.

        It takes one to set off the undoing, so one more may come `in_undo`.
        """
        most = self._injections.most
        is_spent = (self._undo_has_failed or not most) if in_undo else self.injected >= most
        is_skipped, name = self._injections.is_skipped(name), self._numbered(name)
        if is_spent or is_skipped or not self._choose(name, 2, int(name in self._picks)):
            return False
        self._undo_has_failed |= in_undo
        self.injected += not in_undo
        return True

    def _numbered(self, name: str) -> str:
        """A batch, a compensation or a suspension may come again."""
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}, time {self._names[name]}"

    def holds(self, name: str) -> bool:
        """Whether this work is held before it begins. That is settled before the case starts."""
        if name in self._picks:
            self.held[name] = 1
        return name in self._picks

    def _choose(self, name: str, width: int, choice: int) -> int:
        self.remember((name, width))
        self.points.append(Point(name, width, choice, self.injected, len(self.steps), self._past))
        return choice

    def note(self, at_ns: int, text: str, chosen: bool = False) -> None:
        """Add a step."""
        self.steps.append(Step(at_ns, text, chosen))
        self.remember((at_ns, text))

    def remember(self, fact: object) -> None:
        """Add something that two cases with the same choices must agree on."""
        self._past = hash((self._past, fact))

    def picks(self) -> dict[str, int]:
        """What replays this case."""
        return self.held | {point.name: point.choice for point in self.points if point.choice}

    def __str__(self) -> str:
        lines: list[str] = []
        last = len(self.steps)
        for number, step in enumerate(self.steps, 1):
            if last <= MOST_STEPS_SHOWN or step.chosen or not 10 < number <= last - 20:
                mark, seconds = "*" if step.chosen else " ", step.at_ns / NS_PER_SECOND
                lines.append(f"{mark} {number:3}  {seconds:7g} s  {_printable(step.text)}")
            elif lines[-1] != "  ...":
                lines.append("  ...")
        return "\n".join(lines)


def _printable(text: str) -> str:
    """Labels are the user's text, and must not steer a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
