"""The search over cases: each at most once, and after a failure only those that may be shorter."""

from collections import Counter
from random import Random

from issue_runtime.errors import Misuse
from issue_runtime.testing.case import Case, Subject, play
from issue_runtime.testing.frontier import Branch, Frontier
from issue_runtime.testing.schedule import Picks, Schedule

MOST_SHRINKS = 200


class Search:
    """`shortest` is the shortest case that has failed so far."""

    def __init__(self, subject: Subject, budget: int) -> None:
        self._subject = subject
        self._budget = budget
        self._random = Random(subject.seed)
        self._frontier = Frontier(self._random, budget)
        self._holds_to_try: dict[str, int] = {}
        self._holds: dict[str, int] = {}
        self._orders_left_out = False
        self.cases = 0
        self.statuses: Counter[str] = Counter()
        self.shortest: Case | None = None

    def run(self) -> bool:
        """Spend the budget. Return whether it was enough for every case."""
        self._begin_with({})
        while self._frontier or self._holds != self._holds_to_try:
            # Each hang may cost seconds of real time, so one is enough.
            if self.cases >= self._budget or "hung" in self.statuses:
                return False
            if self._holds != self._holds_to_try and (self.cases == 1 or not self._frontier):
                self._holds = dict(self._holds_to_try)
                self._begin_with(self._holds)
            else:
                self._follow(self._frontier.take())
        return self._frontier.whole and not self._orders_left_out

    def _begin_with(self, holds: dict[str, int]) -> None:
        self._take_in(self.replay(holds), holds, 0)

    def _follow(self, branch: Branch) -> None:
        if self.shortest is not None and branch.point.steps >= len(self.shortest.schedule.steps):
            return
        fixed = branch.at + 1
        schedule = Schedule(branch.picks, self._subject.injections, self._random, fixed)
        case = play(self._subject, schedule)
        if len(schedule.points) < fixed or schedule.points[branch.at].past != branch.point.past:
            raise _not_deterministic(f"did not lead to {branch.point.name!r} by the same steps")
        self._take_in(case, branch.picks, fixed)

    def _take_in(self, case: Case, given: dict[str, int], fixed: int) -> None:
        self.cases += 1
        self.statuses[case.status] += 1
        self._holds_to_try |= case.holds_to_try
        self._orders_left_out |= case.orders_left_out
        self._frontier.add(case.schedule, given, fixed)
        self._keep_if_shorter(case)

    def _keep_if_shorter(self, case: Case) -> bool:
        if case.failure is None or (self.shortest and _size(self.shortest) <= _size(case)):
            return False
        self.shortest = case
        return True

    def replay(self, picks: Picks) -> Case:
        """The case that makes these choices, and is otherwise undisturbed."""
        return play(self._subject, Schedule(picks, self._subject.injections))

    def shrink(self) -> Case:
        """Drop the picks that the failure does not need, and make sure that the rest replay it."""
        assert self.shortest is not None
        picks = list(self.shortest.schedule.picks().items())
        start, length = 0, len(picks)
        for _ in range(MOST_SHRINKS):
            if not picks or not length:
                break
            if self._keep_if_shorter(self.replay(dict(picks[:start] + picks[start + length :]))):
                picks = list(self.shortest.schedule.picks().items())
            else:
                start += length
            if start >= len(picks):
                start, length = 0, min(length - length // 2, len(picks)) if length > 1 else 0
        again = self.replay(dict(picks))
        if again.failure is None or again.schedule.steps != self.shortest.schedule.steps:
            how = f"did not repeat this failure\n\n{self.shortest.schedule}"
            raise _not_deterministic(how) from self.shortest.failure
        return again


def _size(case: Case) -> tuple[int, int]:
    return len(case.schedule.steps), len(case.schedule.picks())


def _not_deterministic(how: str) -> Misuse:
    return Misuse(
        "the graph or its check is not deterministic. Make ports and fakes anew in `build` or "
        "`state`, seed anything random, and keep real clocks and sockets out. "
        f"The same choices {how}"
    )
