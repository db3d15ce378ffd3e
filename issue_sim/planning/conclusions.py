"""Findings in words: how long runs take, what limits them, and what a reader should know."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from issue_sim import formatting
from issue_sim.formatting import counted, duration, percent, shortened
from issue_sim.history.findings import error_of
from issue_sim.history.replay import Replay
from issue_sim.measure import BATCH_TO_FILL, time_of_period
from issue_sim.model import Model
from issue_sim.results import (
    Analysis,
    Plan,
    Point,
    PortUse,
    RateUse,
    Result,
    Runs,
    Settings,
    Slots,
    Study,
)
from issue_spec.limits import NS_PER_SECOND

_WORTH_A_MENTION, _LIMITING = 0.05, 0.3
_MOST_WORKLOADS_IN_WORDS = 3
_NEAR_THE_RECORD = 0.1

AnyResult = TypeVar("AnyResult", bound=Result)
# The share of the run time that goes if a limit is lifted, under the words for that limit.
Savings = Mapping[str, float]


def finished(result: AnyResult, model: Model) -> AnyResult:
    """The result with a history's record, and with the gravest caveats first in its conclusion."""
    sentences = [result.conclusion]
    if result.unsupported and not isinstance(result, Analysis):
        sentences.append(f"The runs played cannot support an answer. {result.unsupported}")
    if isinstance(model, Replay):
        # These give the cautious end of a range, and say so themselves.
        is_tradeoff = isinstance(result, Study) and result.question == "tradeoff"
        doubts = () if is_tradeoff or isinstance(result, Plan) else _about_doubts(model)
        sentences = [*_about_cores(model), *_about_distance(model), *doubts, *sentences]
        result = replace(result, record=model.record)
    return replace(result, conclusion=" ".join(filter(None, sentences)))


def explained(analysis: Analysis, model: Model) -> Analysis:
    """The analysis of a model, with its conclusion, its caveats and any recorded times."""
    notes = [*model.notes, *about_sizes(model, [{}]), *_about_use(model, analysis), *analysis.notes]
    if isinstance(model, Replay):
        analysis, runs = replace(analysis, record=model.record), model.history.runs
        if (timed := (runs.wall >= 0) & (runs.outer < 0)).any() and model.traffic == 1:
            mean = float(runs.wall[timed].mean()) / NS_PER_SECOND
            analysis = replace(analysis, recorded=model.record.mean if model.record else mean)
    return replace(analysis, conclusion=conclude(analysis), notes=tuple(dict.fromkeys(notes)))


def conclude(analysis: Analysis, savings: Mapping[str | None, Savings] | None = None) -> str:
    """The analysis in a few sentences. Under overload they give no run time, as none is steady.

    Of several limits, only `savings` can name the one to blame: runs may wait at another.
    """
    if analysis.overloaded:
        causes = [overload(name, use) for name, use in analysis.ports.items() if use.overloaded]
        return (
            f"Overloaded: {'; '.join(causes)}. "
            "The queue grows for as long as runs keep arriving, so there is no steady run time."
        )
    groups: dict[str | None, Runs] = {None: analysis}
    if 1 < len(analysis.workloads) <= _MOST_WORKLOADS_IN_WORDS:
        groups = dict(analysis.workloads.items())
    sentences = [analysis.unsupported]
    for name, runs in groups.items():
        sentences.append(_how_long(runs, f" of {name}" if name else ""))
        sentences.append(_limit(analysis, name, savings[name] if savings else {}))
    return " ".join(filter(None, [*sentences, worst_times(analysis)]))


def worst_times(analysis: Analysis) -> str:
    """The stretch of a repeating period in which runs wait longest, if one stands out."""
    worst = [row for row in analysis.by_time if row.worst]
    wait = sum(row.wait * row.share for row in worst) / (sum(row.share for row in worst) or 1)
    if not analysis.period or wait < _WORTH_A_MENTION * analysis.wall.mean or not wait:
        return ""
    # The stretch may run over the end of the period.
    ends = {row.end % analysis.period for row in worst}
    first = next((row for row in worst if row.begin not in ends), worst[0])
    end = worst[worst.index(first) - 1].end
    return (
        f"Runs wait longest if they arrive from {first.label} to"
        f" {time_of_period(end, analysis.period)}: {duration(wait)} on average."
    )


def _how_long(runs: Runs, of_workload: str) -> str:
    wall = runs.wall
    if runs.runs == 1:
        ending = max(runs.shares, key=runs.shares.__getitem__)
        how = "" if ending == "succeeded" else f" and ends {ending}"
        return f"The run{of_workload} takes {duration(wall.mean)}{how}."
    missed = 1 - runs.shares["succeeded"]
    shed = f" ({percent(runs.shed)} are shed)" if runs.shed else ""
    return (
        f"A run{of_workload} takes {duration(wall.mean)} on average, "
        f"and 95% take at most {duration(wall.p95)}"
        + (f"; {percent(missed)} do not succeed{shed}." if missed else ".")
    )


def share_of_runs(analysis: Analysis, workload: str | None) -> float:
    """The part of all runs that are this workload's."""
    own = analysis.workloads.get(workload) if workload else None
    return own.runs / analysis.runs if own else 1


def _path_times(
    analysis: Analysis, workload: str | None, *, with_limits: bool
) -> tuple[dict[str, float], dict[str, float]]:
    """Seconds of the mean critical path: working by op, and waiting by the words for it.

    Waits for what can be lifted are there only `with_limits`.
    """
    work: dict[str, float] = defaultdict(float)
    waits: dict[str, float] = defaultdict(float)
    for op in (op for op in analysis.ops if workload in (None, op.workload)):
        weight, port = share_of_runs(analysis, op.workload), analysis.ports[op.port]
        work[op.own_label or op.label] += weight * op.path.run
        waits["backing off before retries"] += weight * op.path.backoff
        if with_limits:
            waits[main_wait(op.port, port)] += weight * op.path.queue
            waits["being held by the window or a pause"] += weight * op.path.held
        elif port.queue.other == BATCH_TO_FILL:
            share = port.queue.for_other / port.queue.mean
            waits[_other_wait(op.port, port)] += weight * share * op.path.queue
    for name, closing in analysis.journal_times.items():
        if workload in (None, name):
            waits["committing and undoing effects"] += share_of_runs(analysis, name) * closing
    return work, waits


def _limit(analysis: Analysis, workload: str | None, savings: Savings) -> str:
    """What the critical paths of these runs were spent on, and which limit is to blame."""
    work, all_waits = _path_times(analysis, workload, with_limits=True)
    _, waits = _path_times(analysis, workload, with_limits=not savings)
    if not work or not (seconds := sum(work.values()) + sum(all_waits.values())):
        return ""
    label = max(work, key=work.__getitem__)
    working, all_work = work[label] / seconds, sum(work.values()) / seconds
    shares = {wait: time / seconds for wait, time in waits.items()} | dict(savings)
    wait, waiting = max(shares.items(), key=lambda item: item[1])

    is_known = savings or _waits_for_one_thing(analysis)
    opening = "What limits it is" if is_known else "Its time goes mainly on"
    if waiting >= min(max(all_work, _WORTH_A_MENTION), max(min(working, 1 - waiting), _LIMITING)):
        if wait in savings:
            return f"{opening} {wait}: lifting that would save {percent(waiting)} of the time."
        return f"{opening} {wait}, {percent(waiting)} of the time."
    if waiting >= _WORTH_A_MENTION:
        rest = f"not {wait} would save" if wait in savings else f"{wait} takes"
        rest += f" {percent(waiting)}"
    elif analysis.nested_runs_wait:
        rest = "the waits of nested runs count as the work of the ops around them"
    elif waited := sum(all_waits.values()):
        rest = f"waiting takes {percent(waited / seconds)}"
    else:
        rest = "nothing on that path waits"
    most = f"most of all {shortened(label)} ({percent(working)} of the time)"
    return f"{opening} the work on the critical path, {most}; {rest}."


def _waits_for_one_thing(analysis: Analysis) -> bool:
    waits = []
    for port in analysis.ports.values():
        waits += [port.queue.for_slots, port.queue.for_other, *(rate.wait for rate in port.rates)]
    return sum(map(bool, waits)) <= 1 and not analysis.path_time.held


def _other_wait(name: str, port: PortUse) -> str:
    return f"waiting at {name} for {port.queue.other}"


def slot_wait(name: str, port: PortUse) -> str:
    """`waiting for a slot on linux`, `waiting for GPUs on gpu`."""
    return f"waiting for {f'{port.slot}s' if port.slot else 'a slot'} on {name}"


def rate_wait(name: str, rate: RateUse) -> str:
    """`waiting for the rate of 500 issues per 1m on llm`."""
    return f"waiting for {_rate(name, rate)}"


def main_wait(name: str, port: PortUse) -> str:
    """What ops mostly wait for at this port."""
    if port.queue.for_other > max(port.queue.for_slots, port.queue.for_rates):
        return _other_wait(name, port)
    if port.queue.for_slots >= port.queue.for_rates:
        return slot_wait(name, port)
    rate = max(port.rates, key=lambda rate: rate.wait, default=None)
    if rate is None or rate.wait < port.queue.for_rates / (len(port.rates) + 1):
        return f"waiting while {name} is held"
    return rate_wait(name, rate)


def _rate(name: str, rate: RateUse) -> str:
    return f"the rate of {formatting.rate(rate.limit, rate.per, rate.unit)} on {name}"


def overload(name: str, port: PortUse) -> str:
    """Why this port cannot keep up."""
    rate = max(port.rates, key=lambda rate: rate.offered_load or 0, default=None)
    on_slots, on_rate = port.offered_load or 0, (rate.offered_load if rate else 0) or 0
    if rate and on_rate >= min(on_slots, 1):
        load, cause = on_rate, f"{_rate(name, rate)} lets through"
    else:
        size = formatting.sizes({name: port.slots}, {name: port.slot or "slot"})
        load, cause = on_slots, f"{size} can serve"
    sentence = f"the work that arrives is {percent(load)} of what {cause}"
    if load > 0.98:
        return sentence
    if port.queue.other:
        return f"{sentence}, but it also waits for {port.queue.other}"
    return f"{sentence}, in pieces too large to fill all of that"


def close_call(point: Point) -> str:
    """The remark " (a close call, 80% likely to hold)" for a point in doubt, or else nothing."""
    if not point.in_doubt:
        return ""
    return f" (a close call, {formatting.likelihood(point.likelihood)} likely to hold)"


def more_than(chosen: Point, slots: Slots, settings: Settings) -> str:
    """In words, those of the `slots` and `settings` that differ from the `chosen` ones."""
    more = {port: size for port, size in slots.items() if size != chosen.slots[port]}
    keys = {key: value for key, value in settings.items() if value != chosen.settings[key]}
    return formatting.choice(more, keys, chosen.slot)


# Caveats, a sentence each


def _about_use(model: Model, analysis: Analysis) -> Iterator[str]:
    """A warning for each port that has more slots in use than the record ever had."""
    for name, port in model.ports.items():
        use = analysis.ports[name]
        # Chance peaks of a port that never fills grow with the runs played, and say little.
        peak = use.peak if use.peak == port.slots else min(use.peak, round(2 * use.busy))
        if port.recorded_use and peak > port.recorded_use:
            yield (
                f"This leaves the recorded range: {name} has {use.peak:,} slots in use at once,"
                f" and the record never more than {port.recorded_use:,}. Its work may slow down by"
                " more than the record could show."
            )


def about_sizes(model: Model, choices: Sequence[Slots]) -> Iterator[str]:
    """A warning for each port that is given a size outside its recorded range."""
    for name, port in model.ports.items():
        if port.recorded_slots is None:
            continue
        least, most = port.recorded_slots
        sizes = (choice.get(name, port.slots) for choice in choices)
        if any(size is None or not least <= size <= most for size in sizes):
            recorded = counted(most, port.slot or "slot")
            recorded = f"{least:,} to {recorded}" if least < most else recorded
            yield (
                f"This leaves the recorded range: {name} was recorded at {recorded}, and its work"
                " and overheads may differ at other sizes."
            )


def about_prices(model: Model) -> Iterator[str]:
    """A warning for each port that the cost leaves out, or whose price it guesses."""
    for name, port in model.ports.items() if model.priced else ():
        if port.built_in:
            continue
        if port.slots is None and port.price != 1:
            yield f"The cost leaves out {name}, which is unbounded: give it slots or `autoscale`."
        elif port.slots and port.price == 1:
            yield f"The cost counts {name} at 1 a slot and hour, as it does any port with no price."


def unexplained(ports: Iterable[str]) -> str:
    """The clause which says that the recorded waits on these ports have two readings."""
    waits = f"the recorded waits on {formatting.some_of(sorted(ports))}"
    return f"A full pool does not explain {waits}, so this history does not carry one size"


def _about_doubts(model: Replay) -> Iterator[str]:
    if doubts := model.doubts - model.kept:
        yield (
            f"{unexplained(doubts)}. Here jobs are held back as they were: more slots may gain more"
            " than is shown, and fewer slots or more traffic may lose more."
        )


def _about_cores(model: Replay) -> Iterator[str]:
    pools = model.history.pools
    ports = [model.ports[n] for n, pool in pools.items() if pool.on_one_machine and not pool.cores]
    if not all(port.slowdown for port in ports):
        yield (
            "The history was read as recorded on a machine with a core for each job; if jobs"
            " competed for cores, say how many it had with --cores N."
        )


def _about_distance(model: Replay) -> Iterator[str]:
    """A warning if the replay is far from the record, unless keys add the overheads it lacked."""
    found, record = model.findings, model.record
    is_calibrated = model.staging_ns_per_gb or any(
        model.ports[name].overhead_ns != port.overhead_ns for name, port in found.ports.items()
    )
    if record and not is_calibrated and abs(error := error_of(record)) > _NEAR_THE_RECORD:
        how = f"{percent(abs(error))} {'shorter' if error < 0 else 'longer'}"
        yield f"At the recorded sizes the replay is {how} than the record, so it may be far off."
        if not found.times:
            yield "It lacks the engine's own overheads, which `issue-sim fit` estimates."
