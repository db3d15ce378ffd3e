"""What all runs share: the clock, the ports, the input in hand, and the record of what was seen."""

from collections import Counter
from collections.abc import Callable

from issue_sim.conformance.reference.clock import Clock
from issue_sim.conformance.reference.ops import Op
from issue_sim.conformance.reference.ports import Claim, Group, Port
from issue_sim.conformance.reference.steps import Event


class World:
    def __init__(self) -> None:
        self.clock = Clock()
        self.ports: dict[str, Port] = {}
        self.waiting: list[Claim] = []
        self.newest_groups: dict[object, Group] = {}
        self.joinings = 0
        self.events: list[Event] = []
        # How often each rare situation came up: a campaign that meets none proves little.
        self.reached: Counter[str] = Counter()
        # Inputs that follow this one before any timer, such as the end of work that it cancels.
        self.is_refusing = False
        self.next_inputs: list[Callable[[], None]] = []
        # The input in hand looks only at the ports and runs that it has touched.
        self.touched: list[Port] = []
        self.concerned: list[int] = []
        self.newcomers: list[Claim] = []
        self.news: list[tuple[int, str, str, tuple[str, ...]]] = []

    def tell(self, run: int, kind: str, name: str = "", detail: tuple[str, ...] = ()) -> None:
        """Have this seen when the input has been handled (I5, I7)."""
        self.news.append((run, kind, name, detail))

    def see(self, run: int, kind: str, name: str = "", detail: tuple[str, ...] = ()) -> None:
        self.events.append(Event(run, kind, name, self.clock.now, detail))

    def touch(self, port: Port) -> Port:
        if port not in self.touched:
            self.touched.append(port)
        return port

    def concern(self, run: int) -> None:
        if run not in self.concerned:
            self.concerned.append(run)

    def backoff(self, op: Op) -> int:
        return op.plan.backoff << (op.attempts_of_allowance() - 1)
