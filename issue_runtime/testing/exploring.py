"""`explore`: run a user's graph in every order, with every fault and abort, and check each.

Each case is tried at most once, and after a failure only those that may be shorter.
"""

from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from random import Random
from typing import Any, NoReturn, TypeAlias, TypedDict, TypeVar, Unpack, overload

from issue_runtime.api import arguments
from issue_runtime.api.options import Retry, Undo
from issue_runtime.errors import Misuse
from issue_runtime.ops import Op
from issue_runtime.outcome import Outcome
from issue_runtime.testing.case import Arguments, Case, ErrorKinds
from issue_runtime.testing.stepped_loop import ChoicePoint, Picks, Schedule
from issue_runtime.testing.virtual_loop import refuse_running_loop
from issue_spec.limits import OnFault

MOST_SHRINKS = 200
_FEWEST_KEPT = 4

# A point's name, and the injections before it. By name alone, the many cases that have had their
# injection would crowd out the orders that lead up to one.
_Kind = tuple[str, int]


@dataclass(slots=True)
class _Fork:
    """Point number `at` of an earlier case, whose first `kept` picks lead to it.

    Its other ways are tried in a circle, from the `first`.
    """

    picks: list[tuple[str, int]]
    kept: int
    at: int
    point: ChoicePoint
    first: int
    tried: int = 0

    def next_picks(self) -> Picks:
        name, width, taken, *_ = self.point
        choice = (taken + 1 + (self.first + self.tried) % (width - 1)) % width
        self.tried += 1
        return dict(self.picks[: self.kept]) | ({name: choice} if choice else {})


class _Frontier:
    """The ways that no case has taken yet. Each leads to a new case.

    Points of each kind take `turns`, so that a sample spreads over every fault and every move.
    """

    def __init__(self, random: Random, budget: int) -> None:
        self.random, self.room = random, budget
        self.forks: dict[_Kind, list[_Fork]] = {}
        self.turns: deque[_Kind] = deque()
        self.is_whole = True

    def add(self, schedule: Schedule) -> None:
        """Take in the points that a case met after its fixed ones."""
        picks, new_kinds = list(schedule.given.items()), []
        for at, point in enumerate(schedule.points[schedule.fixed :], schedule.fixed):
            fork = _Fork(picks, len(picks), at, point, self.random.randrange(point.width))
            if not (forks := self.forks.setdefault(kind := (point.name, point.injected), [])):
                new_kinds.append(kind)
            if self.room < 0 and len(forks) >= _FEWEST_KEPT:  # The budget cannot reach them all.
                forks[self.random.randrange(len(forks))], self.is_whole = fork, False
            else:
                forks.append(fork)
                self.room -= 1
            if point.choice:
                picks.append((point.name, point.choice))
        self.random.shuffle(new_kinds)
        self.turns += new_kinds

    def take(self) -> tuple[_Fork, Picks]:
        forks = self.forks[kind := self.turns.popleft()]
        at = self.random.randrange(len(forks))
        forks[at], forks[-1] = forks[-1], forks[at]
        fork, picks = forks[-1], forks[-1].next_picks()
        if fork.tried == fork.point.width - 1:
            forks.pop()
            self.room += 1
        if forks:
            self.turns.append(kind)
        return fork, picks


class _Search:
    """`shortest` is the shortest case that has failed so far."""

    def __init__(self, options: Arguments) -> None:
        self.options, self.random = options, Random(options.seed)
        self.frontier = _Frontier(self.random, options.budget)
        self.holds_to_try: dict[str, int] = {}
        self.statuses: Counter[str] = Counter()
        self.shortest: Case | None = None

    def run(self) -> bool:
        """Spend the budget. Return whether it was enough for every case."""
        holds: dict[str, int] = {}
        self.take_in(Case(self.options, holds).play())
        while self.frontier.turns or holds != self.holds_to_try:
            # Each hang may cost seconds of real time, so one is enough.
            if (cases := self.statuses.total()) >= self.options.budget or "hung" in self.statuses:
                return False
            if holds != self.holds_to_try and (cases == 1 or not self.frontier.turns):
                holds = dict(self.holds_to_try)
                self.take_in(Case(self.options, holds).play())
            else:
                self.follow(*self.frontier.take())
        return self.frontier.is_whole

    def follow(self, fork: _Fork, picks: Picks) -> None:
        if self.shortest and fork.point.steps >= len(self.shortest.schedule.steps):
            return
        case = Case(self.options, picks, self.random, fixed=fork.at + 1).play()
        points = case.schedule.points
        if len(points) <= fork.at or points[fork.at].past != fork.point.past:
            raise _not_deterministic(f"did not lead to {fork.point.name!r} by the same steps")
        self.take_in(case)

    def take_in(self, case: Case) -> None:
        self.statuses[case.status] += 1
        self.holds_to_try |= case.run.holds_to_try
        self.frontier.is_whole &= not case.loop.orders_left_out
        self.frontier.add(case.schedule)
        self.shortest = case if _is_shorter(case, self.shortest) else self.shortest


def _is_shorter(case: Case, than: Case | None) -> bool:
    """Whether it fails, and in fewer steps or else with fewer picks."""
    if case.failure is None or than is None:
        return case.failure is not None
    own, other = case.schedule, than.schedule
    return (len(own.steps), len(own.picks)) < (len(other.steps), len(other.picks))


def _shrunk(case: Case) -> Case:
    """Drop ever shorter stretches of picks, and make sure that the rest replay the failure."""
    start, length = 0, len(case.schedule.picks)
    for _ in range(MOST_SHRINKS):
        picks = list(case.schedule.picks.items())
        if start >= len(picks):
            start, length = 0, min(length - length // 2, len(picks)) if length > 1 else 0
        if not length:
            break
        other = Case(case.options, dict(picks[:start] + picks[start + length :])).play()
        case, start = (other, start) if _is_shorter(other, case) else (case, start + length)
    again = Case(case.options, case.schedule.picks).play()
    if again.failure is None or again.schedule.steps != case.schedule.steps:
        how = f"did not repeat this failure\n\n{case.schedule}"
        raise _not_deterministic(how) from case.failure
    return again


def _not_deterministic(how: str) -> Misuse:
    return Misuse(
        "the graph or its check is not deterministic. Make ports and fakes anew in `build` or "
        "`state`, seed anything random, and keep real clocks and sockets out. "
        f"The same choices {how}"
    )


State = TypeVar("State")
Opts = TypeVar("Opts")
_Built: TypeAlias = Mapping[str, Op[object, Opts]] | Awaitable[Mapping[str, Op[object, Opts]]]


@dataclass(frozen=True, slots=True)
class Exploration:
    """So many `cases` ran: all there are if `exhaustive`, else a sample drawn with `seed`.

    `statuses` counts how their runs ended. With no "succeeded", the check has seen no success.
    """

    exhaustive: bool
    cases: int
    seed: int
    statuses: Mapping[str, int]

    def __str__(self) -> str:
        cases = f"{self.cases:,} case{'s' * (self.cases != 1)}"
        how = "exhaustive" if self.exhaustive else f"sampled with seed {self.seed}"
        ends = ", ".join(f"{count:,} {status}" for status, count in self.statuses.items())
        return f"{how}: {cases} ({ends})"


class _Keywords(TypedDict, total=False):
    on_fault: OnFault
    window: int | None
    deadline: float | None
    undo: Undo | None
    answers: Mapping[str, object] | None
    injections: int
    skip: str | Iterable[str]
    fault: Callable[[str], Exception]
    allow: ErrorKinds
    budget: int
    seed: int
    replay: Mapping[str, int] | None


@overload
def explore(
    build: Callable[[], _Built[None]],
    check: Callable[[Outcome], object],
    *,
    opts: None = None,
    **options: Unpack[_Keywords],
) -> Exploration: ...
@overload
def explore(
    build: Callable[[], _Built[Opts]],
    check: Callable[[Outcome], object],
    *,
    opts: Opts,
    **options: Unpack[_Keywords],
) -> Exploration: ...
@overload
def explore(  # To hold the graph to `State` would refuse a state that meets two unrelated needs.
    build: Callable[[State], _Built[Any]],
    check: Callable[[Outcome, State], object],
    *,
    state: Callable[[], Awaitable[State]] | Callable[[], State],
    opts: None = None,
    **options: Unpack[_Keywords],
) -> Exploration: ...
@overload
def explore(
    build: Callable[[State], _Built[Opts]],
    check: Callable[[Outcome, State], object],
    *,
    state: Callable[[], Awaitable[State]] | Callable[[], State],
    opts: Opts,
    **options: Unpack[_Keywords],
) -> Exploration: ...
def explore(build: Any, check: Any, *, replay: Picks | None = None, **options: Any) -> Exploration:
    """Run `build()` in each order, with each fault and abort, and `check(outcome)` each time.

    With `state`, each case calls it for a fresh value, which goes to `build(state)` and
    `check(outcome, state)`, and is the run's opts unless `opts` is given. A case has at most
    `injections` faults, timeouts, aborts and cancellations, and one fault in undoing them, but none
    whose name fits a pattern in `skip`. An error that was not injected fails the case, unless it is
    of a kind in `allow`. A suspension is resumed with those of `answers` that its pauses ask for.
    If there are over `budget` cases, a sample runs.
    A failure is an `AssertionError` that shows the shortest schedule and how to `replay` it.
    """
    __tracebackhide__ = True
    refuse_running_loop("explore")
    checked = Arguments(build, check, **options)
    if replay is not None:
        return _replayed(checked, replay)
    search = _Search(checked)
    exhaustive, statuses = search.run(), search.statuses
    found = Exploration(exhaustive, statuses.total(), checked.seed, dict(statuses.most_common()))
    if search.shortest is not None:
        heading = f"The search was {found}.\nThe shortest schedule{'' if exhaustive else ' found'}"
        _report(_shrunk(search.shortest), heading)
    return found


def _replayed(options: Arguments, replay: Picks) -> Exploration:
    __tracebackhide__ = True
    if not isinstance(replay, Mapping):
        raise TypeError(f"replay is the dict that a failure prints, not {replay!r}")
    picks = {name: arguments.whole_number(f"replay[{name!r}]", replay[name]) for name in replay}
    if (case := Case(options, picks).play()).failure is not None:
        _report(case, "The replayed schedule")
    if unused := dict(picks.items() - case.schedule.picks.items()):
        raise ValueError(f"the check passed, but this graph has no place for {unused}")
    return Exploration(False, 1, options.seed, {case.status: 1})


def _report(case: Case, heading: str) -> NoReturn:
    __tracebackhide__ = True
    error, options = case.failure, case.options
    what = str(error) if isinstance(error, AssertionError) else f"the check raised {error!r}"
    words = [_source(options.build, "build"), _source(options.check, "check")]
    for field in fields(options)[2:]:
        name, value = field.name, getattr(options, field.name)
        if name in ("opts", "answers"):  # These are the test's own objects.
            words += [] if value is None else [f"{name}={name}"]
        elif name not in ("skip", "budget") and value != field.default:
            words.append(f"{name}={_source(value, name)}")
    raise AssertionError(
        f"{what or 'the check failed'}\n\n{heading}:\n{case.schedule}\n\n"
        f"Replay it with:\nexplore({', '.join(words)}, replay={case.schedule.picks!r})"
    ) from error


def _source(value: object, if_nameless: str = "function") -> str:
    """An argument as it is written in a test."""
    if isinstance(value, Undo | Retry):
        own = [(f, getattr(value, f.name)) for f in fields(value) if f.init]
        words = (f"{f.name}={_source(given)}" for f, given in own if given != f.default)
        return f"{type(value).__name__}({', '.join(words)})"
    if isinstance(value, tuple):
        return _source(value[0]) if len(value) == 1 else f"({', '.join(map(_source, value))})"
    if not callable(value):
        return repr(value)
    name = str(getattr(value, "__name__", ""))
    return name if name.isidentifier() else if_nameless
