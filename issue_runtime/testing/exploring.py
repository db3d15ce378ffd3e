"""`explore`: run a user's graph in every order, with every fault and abort, and check each."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack, overload

from issue_runtime.api import arguments
from issue_runtime.ops import Op
from issue_runtime.outcome import Outcome
from issue_runtime.testing.case import Case, Subject
from issue_runtime.testing.search import Search
from issue_runtime.testing.stand_ins import InjectedFault
from issue_runtime.testing.virtual_loop import refuse_running_loop
from issue_spec.limits import OnFault

State = TypeVar("State")
_Graph: TypeAlias = Mapping[str, Op[object, Any]]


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
    opts: object
    on_fault: OnFault
    window: int | None
    injections: int
    fault: Callable[[str], Exception]
    budget: int
    seed: int
    replay: Mapping[str, int] | None


@overload
def explore(
    build: Callable[[], _Graph | Awaitable[_Graph]],
    check: Callable[[Outcome], object],
    **options: Unpack[_Keywords],
) -> Exploration: ...
@overload
def explore(
    build: Callable[[State], _Graph | Awaitable[_Graph]],
    check: Callable[[Outcome, State], object],
    *,
    state: Callable[[], Awaitable[State]] | Callable[[], State],
    **options: Unpack[_Keywords],
) -> Exploration: ...
def explore(
    build: Callable[..., Any],
    check: Callable[..., Any],
    *,
    state: Callable[[], Any] | None = None,
    opts: object = None,
    on_fault: OnFault = "squash",
    window: int | None = None,
    injections: int = 1,
    fault: Callable[[str], Exception] = InjectedFault,
    budget: int = 2000,
    seed: int = 0,
    replay: Mapping[str, int] | None = None,
) -> Exploration:
    """Run `build()` in each order, with each fault and abort, and `check(outcome)` each time.

    With `state`, each case calls it for a fresh value, which goes to `build(state)` and
    `check(outcome, state)`, and is the run's opts unless `opts` is given. A case has at most
    `injections` faults, timeouts and aborts. If there are over `budget` cases, a sample runs.
    A failure is an `AssertionError` that shows the shortest schedule and how to `replay` it.
    """
    __tracebackhide__ = True
    refuse_running_loop("explore")
    for name, given in {"build": build, "check": check, "fault": fault, "state": state}.items():
        if not callable(given) and (name != "state" or given is not None):
            raise TypeError(f"{name} must be a function or a class; pass it without calling it")
    injections = arguments.whole_number("injections", injections, least=0)
    seed = arguments.whole_number("seed", seed, least=None)
    subject = Subject(build, check, state, opts, on_fault, window, injections, fault, seed)
    search = Search(subject, arguments.whole_number("budget", budget))

    if replay is not None:
        case = search.replay(_checked(replay))
        if case.failure is not None:
            raise _failure(subject, case, "The replayed schedule") from case.failure
        if unused := dict(replay.items() - case.schedule.picks().items()):
            raise ValueError(f"the check passed, but this graph has no place for {unused}")
        return Exploration(False, 1, seed, {case.status: 1})

    exhaustive = search.run()
    found = Exploration(exhaustive, search.cases, seed, dict(search.statuses.most_common()))
    if search.shortest is not None:
        case = search.shrink()
        heading = f"The search was {found}.\nThe shortest schedule{'' if exhaustive else ' found'}"
        raise _failure(subject, case, heading) from case.failure
    return found


def _checked(replay: Mapping[str, int]) -> Mapping[str, int]:
    if not isinstance(replay, Mapping):
        raise TypeError(f"replay is the dict that a failure prints, not {replay!r}")
    return {name: arguments.whole_number(f"replay[{name!r}]", replay[name]) for name in replay}


def _failure(subject: Subject, case: Case, heading: str) -> AssertionError:
    error = case.failure
    what = str(error) if isinstance(error, AssertionError) else f"the check raised {error!r}"
    return AssertionError(
        f"{what or 'the check failed'}\n\n{heading}:\n{case.schedule}\n\n"
        f"Replay it with:\n{_replay_line(subject, case)}"
    )


def _replay_line(subject: Subject, case: Case) -> str:
    words = [_name(subject.build, "build"), _name(subject.check, "check")]
    if subject.state is not None:
        words.append(f"state={_name(subject.state, 'state')}")
    if subject.opts is not None:
        words.append("opts=opts")
    if subject.fault is not InjectedFault:
        words.append(f"fault={_name(subject.fault, 'fault')}")
    for name, default in {"on_fault": "squash", "window": None, "injections": 1, "seed": 0}.items():
        if (value := getattr(subject, name)) != default:
            words.append(f"{name}={value!r}")
    return f"explore({', '.join(words)}, replay={case.schedule.picks()!r})"


def _name(function: object, otherwise: str) -> str:
    name = str(getattr(function, "__name__", ""))
    return name if name.isidentifier() else otherwise
