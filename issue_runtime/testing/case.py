"""One case: build the graph, run it under a schedule on a loop of its own, and check it."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from random import Random
from typing import Any

from issue_runtime.api import arguments
from issue_runtime.api.options import Undo
from issue_runtime.errors import Abandoned, Aborted, Misuse, QueueFull, WaitTooLong
from issue_runtime.outcome import Failure, Outcome
from issue_runtime.running import abandon, resume
from issue_runtime.testing.stand_ins import InjectedFault, InterceptedRun, awaited
from issue_runtime.testing.stepped_loop import Picks, Schedule, SteppedLoop
from issue_spec.limits import OnFault

MOST_RESUMES = 3  # after faults of one op, which may never succeed

_CANCELLATIONS = 3
# We end runs, and we make sleeps late, which meets the limits that a graph sets itself.
_CAUSED_BY_EXPLORING = (Aborted, Abandoned, TimeoutError, WaitTooLong, QueueFull)

ErrorKinds = type[BaseException] | tuple[type[BaseException], ...]


@dataclass
class Arguments:
    """The arguments of `explore`, checked."""

    build: Callable[..., Any]
    check: Callable[..., Any]
    state: Callable[[], Any] | None = None
    opts: object = None
    answers: Mapping[str, object] | None = None
    fault: Callable[[str], Exception] = InjectedFault
    on_fault: OnFault = "squash"
    window: int | None = None
    deadline: float | None = None
    undo: Undo | None = None
    allow: ErrorKinds = ()
    injections: int = 1
    seed: int = 0
    skip: str | Iterable[str] = ()
    budget: int = 2000

    def __post_init__(self) -> None:
        for name in ("build", "check", "fault", *(() if self.state is None else ["state"])):
            if not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a function or a class; pass it without calling it")
        kinds = self.allow if isinstance(self.allow, tuple) else (self.allow,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise TypeError(f"allow is an exception class or a tuple of them, not {self.allow!r}")
        if not isinstance(self.answers, Mapping | None):
            raise TypeError(f"answers maps the label of a pause to a value, not {self.answers!r}")
        self.injections = arguments.whole_number("injections", self.injections, least=0)
        self.seed = arguments.whole_number("seed", self.seed, least=None)
        self.budget = arguments.whole_number("budget", self.budget)
        skip = self.skip
        names = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"skip is a pattern such as 'cancel *', or a list, not {skip!r}")
        # Only `*` is special, since labels have brackets.
        escaped = (re.escape(name).replace(r"\*", ".*") for name in [*names, *self._hopeless()])
        self.is_skipped = re.compile("|".join(escaped), re.DOTALL).fullmatch

    def _hopeless(self) -> Iterator[str]:
        """What keeps a compensation from acting and is not retried. No graph could survive that."""
        if not self._undo_retries(self.fault):
            yield "fault in the compensation of *"
        if not self._undo_retries(TimeoutError):
            yield "undo timeout *"

    def _undo_retries(self, make: Callable[[str], Exception]) -> bool:
        if isinstance(self.undo, Undo) and self.undo.retry and self.undo.retry.attempts > 1:
            with suppress(Exception):  # A test that raises retries nothing.
                return self.undo.retry._matches(make("to see whether it is retried"))
        return False


class Case:
    """Once it is played, `failure` is what the check raised, or says how the run hung."""

    run: InterceptedRun

    def __init__(
        self, options: Arguments, picks: Picks, random: Random | None = None, fixed: int = 0
    ) -> None:
        self.options = options
        self.schedule = Schedule(picks, options.injections, options.is_skipped, random, fixed)
        self.loop = SteppedLoop(options.seed, self.schedule)
        self.status = "hung"
        self.failure: BaseException | None = None
        self.op_failures: list[Failure] = []

    def play(self) -> "Case":
        """What `state` or `build` raises, or the runtime refuses, is raised here."""
        main = self.loop.create_task(self._build_run_check())
        try:
            self.loop.run_until_hung(main)
            if main.done():
                main.result()
            elif not self.schedule.on:
                raise Misuse(f"state, build or check hangs: {self.loop.hang}")
            else:
                waiting = [call.name for call in self.run.under_way] or ["a queue"]
                names = ", ".join(waiting[:10]) + (", ..." if waiting[10:] else "")
                self.failure = AssertionError(f"the run hangs in {names}: {self.loop.hang}")
        finally:
            self._clean_up(main)
        return self

    async def _build_run_check(self) -> None:
        options = self.options
        state = () if options.state is None else (await awaited(options.state()),)
        graph = await awaited(options.build(*state))
        opts = state[0] if state and options.opts is None else options.opts
        settings = {n: getattr(options, n) for n in ("on_fault", "window", "deadline", "undo")}
        self.run = InterceptedRun(graph, opts, settings, self.loop, options.fault)
        for label in options.answers or ():
            if not {label, str(label).rpartition("[")[0]} & {*self.run.labels}:
                raise ValueError(f"answers names {label!r}, but no op has that label")
        self.schedule.on, self.loop.may_stop = True, self.run.may_stop
        outcome = await self._run_to_end()
        self.schedule.on, self.status = False, outcome.status
        try:
            if await awaited(options.check(outcome, *state)) is False:
                raise AssertionError("the check returned False")
            self._refuse_errors_not_injected()
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException as error:  # `pytest.fail` raises no `Exception`.
            self.failure = error

    async def _run_to_end(self) -> Outcome:
        """Resume or abandon at each suspension, and return the last outcome."""
        note, answers, stalls = self.loop.note, self.options.answers or {}, Counter[str]()
        self.run.may_stop("before the start", under_way=False)
        outcome = await self.run.retire()
        while (suspension := outcome.suspension) is not None:
            at, paused = suspension.label, [label for label, _ in suspension.pauses]
            note(f"the run is suspended at {', '.join(dict.fromkeys([at, *paused]))}")
            if outcome.failures:  # A fault has used the injection, so giving up is a free choice.
                self.op_failures += outcome.failures
                stalls[at] += 1
                gives_up = stalls[at] > MOST_RESUMES or self.schedule.order(f"abandon at {at}", 2)
            else:
                gives_up = self.schedule.injects(f"abandon at {at}")
            if gives_up:
                note("the run is abandoned", chosen=True)
                outcome = await abandon(suspension)
            else:
                self.run.may_stop(f"while suspended at {at}", under_way=False)
                note("the run is resumed")
                given = {label: answers[label] for label in paused if label in answers}
                outcome = await resume(suspension, answers=given)
        self.op_failures += outcome.failures
        self.op_failures += (Failure(*each) for each in self.run.last_errors.items())
        blame = "" if outcome.primary is None else f" at {outcome.primary.label}"
        note(f"the run ends: {outcome.status}{blame}")
        return outcome

    def _refuse_errors_not_injected(self) -> None:
        """With an error of the graph's own, the cases may never reach a success."""
        for failure in self.op_failures:
            if not self._is_expected(error := failure.error, set()):
                raise AssertionError(
                    f"{failure.label!r} raised {error!r}, which was not injected; "
                    f"if it may, pass allow={type(error).__name__}"
                ) from error

    def _is_expected(self, error: BaseException | None, visited: set[int]) -> bool:
        """Whether it is, or was raised `from`, one that we brought about or allow."""
        while error is not None and id(error) not in visited:
            visited = visited | {id(error)}
            is_injected = any(error is each for each in self.run.injected)
            if is_injected or isinstance(error, (self.options.allow, _CAUSED_BY_EXPLORING)):
                return True
            parts = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
            if parts and all(self._is_expected(part, visited) for part in parts):
                return True
            error = error.__cause__
        return False

    def _clean_up(self, main: "asyncio.Task[None]") -> None:
        """Cancel the run first, so that it frees its slots and compensates, and then the rest."""
        self.schedule.on, self.loop.real_wait = False, 0
        with closing(self.loop):
            self._cancel(set() if main.done() else {main})
            for _ in range(_CANCELLATIONS):
                self._cancel(asyncio.all_tasks(self.loop))
            if main.done() and not main.cancelled():
                main.exception()  # It is on its way to the caller, so asyncio need not log it.

    def _cancel(self, tasks: "set[asyncio.Task[Any]]") -> None:
        for task in tasks:
            task.cancel()
        if tasks:
            self.loop.run_until_hung(asyncio.gather(*tasks, return_exceptions=True))
