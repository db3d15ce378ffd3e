"""A plan: what to search, the answer beside its neighbours, or why there is none."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import inf

from issue_sim.errors import InputError, quoted
from issue_sim.measure import formatting
from issue_sim.measure.demand import Demand, sample_without_limits, without_limits
from issue_sim.measure.experiment import Experiment
from issue_sim.measure.replications import Measurement
from issue_sim.measure.results import Analysis, Plan, Point, Slots, Target, Verdict
from issue_sim.model import Model
from issue_sim.model.limits import MAX_SLOTS
from issue_sim.planning.curve import cheapest_first
from issue_sim.planning.infeasibility import why_not
from issue_sim.planning.points import Question
from issue_sim.planning.search import EFFORT, Choice, Search
from issue_sim.planning.sizes import is_priced

Ranges = Mapping[str, Sequence[int]]

_MOST_NAMED = 3


def bounded(ranges: Mapping[str, Sequence[int | None]]) -> Ranges:
    """The ranges, which for a plan must all have a price."""
    for port, sizes in ranges.items():
        if None in sizes:
            raise InputError(f"a plan buys slots, so {quoted(port)} cannot vary to 'open'")
    return {port: [size for size in sizes if size] for port, sizes in ranges.items()}


def make_plan(
    experiment: Experiment,
    targets: tuple[Target, ...],
    ranges: Ranges,
    fixed: Slots,
    *,
    neighbours: int,
    exhaustive: bool,
) -> Plan:
    """Search `ranges` or, with none, the ports that are for sale and not `fixed`."""
    model = experiment.model
    sample = sample_without_limits(experiment)
    ranges = ranges or _usual_ranges(model, sample, fixed)
    question = Question(experiment, Demand.of(experiment, sample), targets)
    keeping_up = {
        port: sizes[bisect_left(sizes, question.demand.fewest_slots(port)) :]
        for port, sizes in ranges.items()
    }
    search = Search(question, keeping_up)
    impossible = _is_impossible(question, ranges, sample)
    answer = None if impossible else search.cheapest(inf if exhaustive else EFFORT)
    if answer is None:
        return _no_plan(search, ranges, sample, neighbours)
    return _plan(search, answer, ranges, neighbours)


def _usual_ranges(model: Model, sample: Measurement, fixed: Slots) -> Ranges:
    """The bounded ports, or else all, from their widest claim to twice what they ever used."""
    used = {op.port for op in model.ops()}
    for_sale = [n for n, port in model.ports.items() if n in used - {*fixed} and not port.built_in]
    names = [name for name in for_sale if model.ports[name].slots] or for_sale
    if not names:
        raise InputError("there is no port to size: every op is on 'open' or on a port in --slots")
    ranges = {}
    for name in names:
        fewest = model.widest_claim(name)
        most = max(fewest, 2 * sample.detail.ports[name].peak, model.ports[name].slots or 0)
        ranges[name] = range(fewest, min(most, MAX_SLOTS) + 1)
    return ranges


def _is_impossible(question: Question, ranges: Ranges, sample: Measurement) -> bool:
    """Whether it is certain, without a search, that no sizes will do."""
    model = question.experiment.model
    largest = model.with_slots({port: sizes[-1] for port, sizes in ranges.items()})
    if question.demand.exceeds(largest):
        return True
    return (
        _waiting_never_helps(model)
        and not question.allows(sample)
        and not question.meets(without_limits(model))
    )


def _waiting_never_helps(model: Model) -> bool:
    """A window or a pause depends on the order of ops, and a refused child saves its time."""
    return not any(each.workload.window for each in model.workloads) and not any(
        op.pauses or (op.terms.fan_out == "tolerant" and (op.terms.slots > 1 or op.spend))
        for op in model.ops()
    )


def _plan(search: Search, answer: Choice, ranges: Ranges, neighbours: int) -> Plan:
    slots = search.slots(answer)
    points = _points(search, [slots, *_around(slots, ranges, neighbours)])
    confirmation, analysis = search.fresh.examine("Looking closer", slots)
    confirmation = replace(confirmation, outcome="chosen")
    points = [confirmation if point.slots == slots else point for point in points]
    conclusion = _conclude(confirmation, random=search.question.experiment.model.is_random)
    findings = _findings(search, ranges, answer, conclusion, points, analysis)
    return replace(
        findings, feasible=True, slots=slots, cost=confirmation.cost, confirmation=confirmation
    )


def _no_plan(search: Search, ranges: Ranges, sample: Measurement, neighbours: int) -> Plan:
    question = search.question
    slots = {port: sizes[-1] for port, sizes in ranges.items()}
    point, analysis = question.examine("Finding out why", slots)
    smaller = _points(search, _below(slots, ranges, neighbours))
    conclusion = why_not(question, point, analysis, sample)
    return _findings(search, ranges, None, conclusion, [*smaller, point], analysis)


def _findings(
    search: Search,
    ranges: Ranges,
    answer: Choice | None,
    conclusion: str,
    points: Iterable[Point],
    analysis: Analysis,
) -> Plan:
    """All of a plan but the sizes to buy."""
    experiment = search.question.experiment
    return Plan(
        name=analysis.name,
        conclusion=conclusion,
        feasible=False,
        slots=None,
        cost=None,
        targets=search.question.targets,
        points=tuple(sorted(points, key=cheapest_first)),
        confirmation=None,
        unconfirmed=tuple(map(search.slots, search.unconfirmed)),
        exhaustive=search.exhaustive,
        tried=len(search.met),
        replications=experiment.replications,
        seed=experiment.seed,
        analysis=analysis,
        notes=(*_about_search(search, ranges, answer), *analysis.notes),
        priced=is_priced(experiment.model),
        random=experiment.model.is_random,
    )


def _points(search: Search, choices: Iterable[Slots]) -> list[Point]:
    """An overloaded choice has no figures worth showing, so one replication does for it."""
    question, stage = search.question, "Trying the neighbours"
    known = {tuple(point.slots.values()): point for point in search.points.values()}
    points, steady, overloaded = [], [], []
    for slots in choices:
        if point := known.get(tuple(slots.values())):
            points.append(point)
        elif question.demand.exceeds(question.experiment.model.with_slots(slots)):
            overloaded.append(slots)
        else:
            steady.append(slots)
    glance = replace(question, experiment=replace(question.experiment, replications=1))
    return [*points, *glance.points(stage, overloaded), *question.points(stage, steady)]


def _around(slots: Mapping[str, int], ranges: Ranges, reach: int) -> Iterator[Slots]:
    """The sizes that differ from these in one port, by up to `reach` places in its range."""
    for port, sizes in ranges.items():
        place = bisect_left(sizes, slots[port])
        for size in sizes[max(0, place - reach) : place + reach + 1]:
            if size != slots[port]:
                yield {**slots, port: size}


def _below(largest: Mapping[str, int], ranges: Ranges, halvings: int) -> Iterator[Slots]:
    """The sizes that differ from the largest in one port: half way up its range, a quarter..."""
    for port, sizes in ranges.items():
        for size in {sizes[len(sizes) >> n] for n in range(1, halvings + 1)} - {sizes[-1]}:
            yield {**largest, port: size}


def _conclude(point: Point, *, random: bool) -> str:
    figures = formatting.listed(_figure(verdict, random=random) for verdict in point.verdicts)
    targets = formatting.listed(verdict.target.text for verdict in point.verdicts)
    conclusion = (
        f"Use {formatting.sizes(point.slots)}, at a cost of {formatting.cost(point.cost)} an hour."
        f" That meets {targets}: {'on fresh seeds ' if random else ''}{figures}."
    )
    if any(each.interval and each.interval[1] > each.target.limit for each in point.verdicts):
        return f"{conclusion} It is a close call: add a slot for a margin."
    return conclusion


def _figure(verdict: Verdict, *, random: bool) -> str:
    unbounded = " (from too few runs for an interval)" if random else ""
    interval = (
        f" (95% interval {formatting.span(verdict.interval)})" if verdict.interval else unbounded
    )
    return (
        f"{formatting.statistic(verdict.target)} is {formatting.duration(verdict.value)}{interval}"
    )


def _about_search(search: Search, ranges: Ranges, answer: Choice | None) -> Iterator[str]:
    searched = formatting.listed(f"{port} from {s[0]:,} to {s[-1]:,}" for port, s in ranges.items())
    if not search.exhaustive:
        yield (
            f"The sizes of {searched} were too many to try one by one. Part of the search took it"
            " that more slots are no slower, and may have passed over an answer: --exhaustive"
            " does not."
        )
    elif answer is not None:
        yield f"Searched {searched}. Every cheaper choice is overloaded or misses."
    for choice in search.unconfirmed[-_MOST_NAMED:]:
        yield (
            f"With {formatting.sizes(search.slots(choice))} the search's draws met the target,"
            " but fresh seeds did not."
        )
