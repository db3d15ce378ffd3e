"""What `fit` tells about its model, a sentence each."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from issue_sim.fitting.records.observed import ObservedRun, attempts_in, with_inner
from issue_sim.fitting.results import (
    CLOSE,
    FEWEST_FOR_A_P95,
    FEWEST_TO_TRUST,
    Agreement,
    Check,
    relative_error,
)
from issue_sim.measure.formatting import (
    counted,
    duration,
    percent,
    shortened,
    sizes,
    some_of,
)
from issue_sim.model import Model

_SHARE_WORTH_A_WARNING = 0.02
_ADVICE = {
    "unsure": "Chance could explain that, so plan for the longer time.",
    "disagree": "The model misses something in the history: near this size, trust the replay.",
}


def doubts(runs: Sequence[ObservedRun], agreement: Sequence[Agreement]) -> Iterator[str]:
    """Why the model may not be trusted."""
    endings = Counter(one.ending for _, _, one, _ in attempts_in(runs))
    if cut := endings["aborted"] + endings["timed_out"]:
        yield f"Not taken for durations: {counted(cut, 'attempt')} cut short."
    if shed := sum(
        any(w.shed for each in with_inner([run]) for _, w in each.works) for run in runs
    ):
        yield (
            f"{shed:,} of {counted(len(runs), 'run')} ({percent(shed / len(runs))}) had an op shed"
            " from a queue. They count as demand, and the model sheds by the same limits."
        )
    if len(runs) < FEWEST_TO_TRUST:
        yield f"{counted(len(runs), 'run')} cannot show how much runs vary; record more."
    if any(run.gave_up for run in runs):
        # The model plays those too, so it should differ from the records.
        return
    if off := [each.workload for each in agreement if abs(each.error) > CLOSE]:
        yield f"The model does not reproduce the recorded mean of {some_of(off)}; check it."
    for each in filter(_fails_differently, agreement):
        yield (
            f"Runs of {shortened(each.workload)} succeed"
            f" {percent(each.simulated_succeeded)} of the time in the model, and did"
            f" {percent(each.recorded_succeeded)} of the time as recorded; check that."
        )


def about_overload(model: Model, loads: Mapping[str, float]) -> Iterator[str]:
    """That the model has no steady run time at its own sizes."""
    for name, load in loads.items():
        yield (
            f"The runs ask for {load:.0%} of what {sizes({name: model.ports[name].slots})} can do."
            " At that size the model's queue grows without end, and so do its run times."
        )


def about_checks(checks: Sequence[Check], recorded_mean: float | None) -> Iterator[str]:
    """Where the model and the replay differ, and which of them to trust."""
    own = next((check for check in checks if check.as_recorded), None)
    error = relative_error(own.replay_mean, recorded_mean) if own and recorded_mean else 0
    if abs(error) > CLOSE:
        yield (
            f"Even a replay of the history misses its recorded mean, by {error:+.0%}. Something"
            " that the records do not show decides the run times, so trust neither."
        )
        return
    for check in checks:
        if check.verdict == "agree":
            continue
        name, pair = "p95", (check.model_p95, check.replay_p95)
        if check.runs < FEWEST_FOR_A_P95 or abs(relative_error(*pair)) <= CLOSE:
            name, pair = "mean", (check.model_mean, check.replay_mean)
        ours, theirs = map(duration, pair)
        ports = sizes(check.slots) if check.slots else "these ports"
        yield (
            f"With {ports}, the model's {name} is {ours} and the"
            f" replay's is {theirs}. {_ADVICE[check.verdict]}"
        )


def _fails_differently(each: Agreement) -> bool:
    """By enough to decide a target, and by more than chance."""
    share = each.simulated_succeeded
    chance = 2 * math.sqrt(share * (1 - share) / each.runs)
    return abs(share - each.recorded_succeeded) > max(_SHARE_WORTH_A_WARNING, chance)


def in_words(each: Agreement) -> str:
    """For the top of the file."""
    return (
        f"{each.workload}: as fitted, a run takes {duration(each.simulated_mean)} on average"
        f" (p95 {duration(each.simulated_p95)}); as recorded,"
        f" {duration(each.recorded_mean)} (p95 {duration(each.recorded_p95)})"
        + (f", not counting the {each.gave_up:,} that gave up." if each.gave_up else ".")
    )
