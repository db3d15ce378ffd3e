"""The hooks around an attempt (M1, M2)."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from issue_runtime.api.contexts import HookContext

if TYPE_CHECKING:
    from issue_runtime.engine.attempt import Attempt


async def enter(attempt: Attempt, layers: Iterable[Any]) -> tuple[list[Any], BaseException | None]:
    """Run the `before` hooks. Return the layers that are to be unwound, and the error, if any."""
    run = attempt.run
    entered: list[Any] = []
    for layer in layers:
        error = None
        if (before := getattr(layer, "before", None)) is not None:
            attempt.turn = "hook"
            _, error = await run.call_user(before, HookContext(attempt), guard=attempt)
            run.driver.shelter(attempt)
            attempt.owed_cancel |= run.cancelled  # The hook may have swallowed it.
        if error is None:
            entered.append(layer)
        error = await attempt.prepare_requests(error)
        if error is not None or attempt.timed_out:
            return entered, error
    return entered, None


async def leave(
    attempt: Attempt, entered: list[Any], value: Any, error: BaseException | None
) -> tuple[BaseException | None, list[BaseException]]:
    """Unwind. Return the attempt's error, and those of `after` hooks that failed behind it."""
    reason = attempt.run.results.abort_reason
    further: list[BaseException] = []
    if reason is not None and (error is None or attempt.is_aborts_doing(error)):
        await _tell(attempt, entered, "cancel", reason)
        return error, further
    if error is None:
        for after in _hooks(entered, "after"):
            attempt.turn = "hook"
            _, raised = await attempt.run.call_user(after, HookContext(attempt), value)
            if error is not None and raised is not None:
                further.append(raised)
            error = await attempt.prepare_requests(raised if error is None else error)
    if error is not None:
        await _tell(attempt, entered, "error", error)
    return error, further


async def _tell(attempt: Attempt, entered: list[Any], kind: str, news: BaseException) -> None:
    for hook in _hooks(entered, kind):
        _, raised = await attempt.run.call_user(hook, HookContext(attempt), news)
        if raised is not None:
            attempt.run.blame(attempt.op, raised)


def _hooks(entered: list[Any], kind: str) -> list[Any]:
    return [hook for layer in reversed(entered) if (hook := getattr(layer, kind, None)) is not None]
