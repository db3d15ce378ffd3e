"""The hooks around an attempt (M1, M2)."""

from collections.abc import Iterable
from typing import Any

from issue_runtime.api.contexts import HookContext
from issue_runtime.engine.attempt import Attempt
from issue_runtime.engine.user_code import call_user


async def enter(attempt: Attempt, layers: Iterable[Any]) -> tuple[list[Any], BaseException | None]:
    """Run the `before` hooks. Return the layers that are to be unwound, and the error, if any."""
    run = attempt.run
    entered: list[Any] = []
    for layer in layers:
        error = None
        if (before := getattr(layer, "before", None)) is not None:
            attempt.turn = "hook"
            _, error = await call_user(run, before, HookContext(attempt), guard=attempt)
            run.driver.shield(attempt)
            attempt.owed_cancel |= attempt.is_cancelled  # The hook may have swallowed it.
        if error is None:
            entered.append(layer)
        error = await _end_hook(attempt, error)
        if error is not None or attempt.op in run.spec.timed_out:
            return entered, error
    return entered, None


async def leave(
    attempt: Attempt, entered: list[Any], value: Any, error: BaseException | None
) -> tuple[BaseException | None, list[BaseException]]:
    """Unwind. Return the attempt's error, and those of `after` hooks that failed behind it."""
    further: list[BaseException] = []
    if (reason := _reason_to_cancel(attempt, error)) is not None:
        await _tell(attempt, entered, "cancel", reason)
        return error, further
    if error is None:
        for after in _hooks(entered, "after"):
            attempt.turn = "hook"
            _, raised = await call_user(attempt.run, after, HookContext(attempt), value)
            if error is not None and raised is not None:
                further.append(raised)
            error = await _end_hook(attempt, raised if error is None else error)
    if error is not None:
        await _tell(attempt, entered, "error", error)
    return error, further


async def _end_hook(attempt: Attempt, error: BaseException | None) -> BaseException | None:
    requests = attempt.end_turn()
    return error if requests is None else await requests.prepare_all(error)


def _reason_to_cancel(attempt: Attempt, error: BaseException | None) -> BaseException | None:
    spec, results = attempt.run.spec, attempt.run.results
    if error is None:
        return None if spec.terms[attempt.op].always else results.abort_reason
    if spec.stopped is None or not attempt.is_ended_by_stop(error):
        return None
    return results.cause(spec.stopped) if results.abort_reason is None else results.abort_reason


async def _tell(attempt: Attempt, entered: list[Any], kind: str, news: BaseException) -> None:
    for hook in _hooks(entered, kind):
        _, raised = await call_user(attempt.run, hook, HookContext(attempt), news)
        if raised is not None:
            attempt.blame(raised)


def _hooks(entered: list[Any], kind: str) -> list[Any]:
    return [hook for layer in reversed(entered) if (hook := getattr(layer, kind, None)) is not None]
