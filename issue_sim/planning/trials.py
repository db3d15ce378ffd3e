"""Trials: one choice each, played until it is clear whether it meets the targets."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, sqrt
from typing import NamedTuple, TypedDict, TypeVar

from issue_sim import formatting, measure
from issue_sim.errors import InputError
from issue_sim.measure import FEWEST_CONTROLLED, Control, Demand, Experiment, Measurement, Progress
from issue_sim.model import Floats, Model
from issue_sim.planning.conclusions import explained, finished
from issue_sim.planning.targets import is_clear, judge, tail_of, targets_for, times_of
from issue_sim.planning.what_if import unhindered
from issue_sim.results import Analysis, Choices, Point, Settings, Slots, Target, Verdict

ROUGHER = "The figures of ports and ops are rougher"

# A choice whose true figure is nearer than this to its target may be judged either way.
_TOLERANCE = 0.02
_NEAR, _QUEUES_FOR_A_PASS = 0.8, 3000  # of the limit; lengths of a long queue
_LEAST_EFFORT, _MOST_EFFORT = 0.01, 10_000
_ERROR_OF_DEMAND = 0.01
_DETAIL_EFFORT, _LONG = 20_000, 50_000  # in ops
_FEWEST_IN_DETAIL = 3
_MUCH_LONGER = 1.5

AnyChoices = TypeVar("AnyChoices", bound=Choices)


class Keywords(TypedDict, total=False):
    """The keywords that every question takes. `run` explains them."""

    slots: Slots | None
    traffic: float
    seed: int
    replications: int | None
    workers: int | None
    executor: Executor | None
    progress: Progress | None


@dataclass(frozen=True)
class Setup:
    """A question's model, with the caller's `fixed` sizes and traffic, and how it is played.

    `replications` is None unless the caller chose them.
    """

    model: Model
    targets: tuple[Target, ...]
    fixed: Slots
    workers: measure.Workers
    seed: int
    replications: int | None
    effort: float

    def experiment(self, model: Model) -> Experiment:
        """The model's replications, in which all that the targets are about is measured."""
        waits = tuple(dict.fromkeys(target.port for target in self.targets if target.wait))
        return Experiment.of(model, self.seed, self.replications, self.workers, waits=waits)

    def answer(
        self, figures: AnyChoices, sentences: Iterable[str], notes: Iterable[str]
    ) -> AnyChoices:
        """The result, completed with its conclusion, its notes and what was asked."""
        result = replace(figures, name=self.model.name or "model", targets=self.targets)
        conclusion, notes = " ".join(filter(None, sentences)), tuple(dict.fromkeys(notes))
        result = replace(result, seed=self.seed, conclusion=conclusion, notes=notes)
        return finished(result, self.model)


@contextmanager
def set_up(
    model: Model,
    targets: str | Iterable[str] = (),
    effort: float = 1,
    /,
    *,
    slots: Slots | None = None,
    traffic: float = 1,
    seed: int = 0,
    replications: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Iterator[Setup]:
    """Check a question's arguments. Any processes that it starts end with the block."""
    if not _LEAST_EFFORT <= effort <= _MOST_EFFORT:
        cause = f"choose from {_LEAST_EFFORT} to {_MOST_EFFORT:,}, not {effort:g}"
        raise InputError(cause, "effort")
    model = (model.with_slots(slots) if slots else model).with_traffic(traffic).lengthened()
    with measure.Workers(executor, workers, progress) as pool:
        parsed = targets_for(model, targets)
        yield Setup(model, parsed, slots or {}, pool, seed, replications, effort)


def fixed_cost(model: Model, slots: Slots) -> float:
    """The price per hour of bounded ports that do not autoscale, with these sizes for the model's.

    A schedule counts at its mean size.
    """
    if None in slots.values():
        return inf
    total = 0.0
    for name, port in model.ports.items():
        if name in slots:
            total += port.price * (slots[name] or 0)
        elif not (port.built_in or port.autoscale):
            total += port.price * (port.schedule.mean if port.schedule else port.slots or 0)
    return float(f"{total:.12g}")  # So that 3 at 0.1 cost the same as 1 at 0.3.


class Draws(NamedTuple):
    """The replications that all choices at one level of traffic share."""

    experiment: Experiment
    demand: Demand
    variate: measure.ControlVariate | None


class Trials:
    """All that has been played of one model's choices, so that nothing is played twice.

    The model has been given the `settings`, and choices differ in their ports and their traffic.
    Any targets that they are judged against must be about the same figures as the setup's.
    """

    def __init__(self, setup: Setup, model: Model, settings: Settings) -> None:
        self.setup, self.model, self.settings = setup, model, settings
        self.experiment = setup.experiment(model)
        self.ops_played = 0.0
        self._draws: dict[float, Draws] = {}
        self._played: dict[object, Measurement] = {}

    @cached_property
    def sample(self) -> Measurement:
        """A few replications in which nothing waits."""
        return measure.sample_without_limits(self.experiment, _ERROR_OF_DEMAND)

    def draws(self, model: Model) -> Draws:
        """The replications for this model's level of traffic."""
        if model.traffic not in self._draws:
            setup, experiment, demand = self.setup, self.experiment, Demand()
            if model.traffic != self.model.traffic:
                experiment = setup.experiment(model)
            if any(each.arrivals.per_second for each in model.workloads):
                # A run's work is the same in any traffic, so one sample does for all.
                demand = Demand.of(experiment, self.sample)
            most = setup.replications or measure.MAX_REPLICATIONS
            variate = measure.ControlVariate.of(experiment.model, setup.seed, most, setup.effort)
            self._draws[model.traffic] = Draws(experiment, demand, variate)
        return self._draws[model.traffic]

    def trial(
        self, model: Model, slots: Slots, settings: Settings, targets: Sequence[Target]
    ) -> "Trial":
        """The choice that these `slots` and `settings` name. It may not have been played yet."""
        measurement = self._played.setdefault((*slots.items(), *settings.items()), Measurement())
        return Trial(self, model, slots, {**self.settings, **settings}, targets, measurement)

    def in_full(self, stage: str, choices: Sequence[Slots]) -> Iterator["Trial"]:
        """Each choice of sizes on the usual replications, which all workers share out."""
        models = [self.model.with_slots(slots) for slots in choices]
        measurements = self.experiment.measure_all(stage, models)
        for slots, model, measurement in zip(choices, models, measurements, strict=True):
            yield Trial(self, model, slots, self.settings, self.setup.targets, measurement)

    def without_limits(self, targets: Sequence[Target]) -> "Trial":
        """The model in which no port holds anything back, played until its verdict is clear."""
        model = unhindered(self.model)
        is_sampled = not (model.is_random or any(port.slows for port in model.ports.values()))
        measurement = self._played.setdefault(None, self.sample if is_sampled else Measurement())
        trial = Trial(self, model, {}, {}, targets, measurement)
        trial.settle(trial.usual)
        return trial

    def miss_with_no_limits(self, targets: Sequence[Target]) -> bool:
        """Whether it is certain that neither larger ports nor less traffic would meet them."""
        return not (self.model.order_matters or self.without_limits(targets).met)


class _Judgement(NamedTuple):
    replications: int
    control: Control | None
    overloaded: bool
    verdicts: tuple[Verdict, ...]


@dataclass(eq=False)
class Trial:
    """What has been played of one choice, and how that does against the `targets`."""

    trials: Trials
    model: Model
    slots: Slots
    settings: Settings
    targets: Sequence[Target]
    measurement: Measurement
    _judgement: _Judgement | None = None

    @cached_property
    def draws(self) -> Draws:
        return self.trials.draws(self.model)

    @property
    def usual(self) -> int:
        """The replications that a figure which is not in doubt gets."""
        return self.draws.experiment.replications

    @property
    def played(self) -> int:
        """The replications so far."""
        return self.measurement.replications

    # Playing

    def extend(self, replications: int, *, in_detail: bool = False) -> None:
        """Play on until it has so many replications."""
        if (more := replications - self.played) > 0:
            experiment = self.draws.experiment
            experiment.extend(self.measurement, self.model, replications, in_detail=in_detail)
            self.trials.ops_played += more * experiment.effort

    def look(self) -> None:
        """Play enough for a guess. One replication does if it is long, or to show an overload."""
        one_will_do = self.draws.experiment.effort > _LONG or self.draws.demand.exceeds(self.model)
        self.extend(min(1 if one_will_do else max(FEWEST_CONTROLLED, self.usual // 8), self.usual))

    def play_on(self, most: int) -> None:
        """Play a few replications more, to at `most` so many."""
        self.extend(min(most, self.played + max(2, self.played // 4)))

    def settle(self, most: int, *, in_full: bool = False) -> None:
        """Play on until the verdict is clear, to at `most` so many replications.

        `in_full`, a choice that meets the targets gets the usual number at least.
        """
        self.look()
        if not self.overloaded:
            self.extend(min(FEWEST_CONTROLLED, self.usual, most))
        # Maxima have no likelihood, and compare only over as many runs.
        in_full = in_full or any(verdict.likelihood is None for verdict in self.judged.verdicts)
        while self.played < most:
            if not self.is_clear:
                self.play_on(most)
            elif in_full and self.met and self.played < self.usual:
                self.extend(min(self.usual, most))
            else:
                return

    # Judging

    @cached_property
    def _scores(self) -> Floats | None:
        """For each replication, how crowded its arrivals are at this choice."""
        _, demand, variate = self.draws
        if variate is None or demand.exceeds(self.model):
            return None
        tail = tail_of(self.targets, self.measurement)
        return variate.scores(demand.loads_per_run(self.model), tail)

    @property
    def judged(self) -> _Judgement:
        """The verdicts so far, and the `control` that corrects them for crowded arrivals."""
        if self._judgement is None or self._judgement.replications != self.played:
            control = measure.control_for(self._scores, self.played)
            overloaded = bool(self.draws.demand.overloaded_ports(self.model, self.measurement))
            verdicts = tuple(
                judge(target, times_of(target, self.measurement, control), overloaded=overloaded)
                for target in self.targets
            )
            self._judgement = _Judgement(self.played, control, overloaded, verdicts)
        return self._judgement

    @property
    def overloaded(self) -> bool:
        return self.judged.overloaded

    @property
    def missed(self) -> list[Verdict]:
        return [verdict for verdict in self.judged.verdicts if not verdict.met]

    @property
    def met(self) -> bool:
        return not self.missed

    @property
    def likelihood(self) -> float | None:
        """A lower bound on the chance that all targets are met, from the chance of each."""
        chances = [each.likelihood for each in self.judged.verdicts if each.likelihood is not None]
        if not chances or not (self.met or len(chances) == len(self.targets)):
            return None
        return max(0.0, 1 - sum(1 - chance for chance in chances))

    @property
    def excess(self) -> float:
        """The most by which a figure is over its limit, as a share of that limit."""
        missed = [(each.value, each.target.limit) for each in self.missed]
        ratios = (value / limit if limit else inf for value, limit in missed)
        return inf if self.overloaded else max(ratios, default=1) - 1

    @cached_property
    def _runs_for_a_pass(self) -> float:
        """How many runs must be played before a narrow pass is trusted.

        Work that varies much makes rare long queues, and runs that missed them look safe. Such a
        queue lasts about cv^2 load / (1 - load)^2 runs, where cv is that of a run's work.
        """
        demand, longest = self.draws.demand, 0.0
        for (_, port), variability in self.trials.sample.work_variability().items():
            load = demand.on_slots(port, self.model.ports[port]) or 0
            if load < 1 and port not in demand.shedding:
                longest = max(longest, variability * load / (1 - load) ** 2)
        return _QUEUES_FOR_A_PASS * longest

    @property
    def is_clear(self) -> bool:
        """Whether the verdict is unlikely to be wrong by more than the tolerance."""
        _, control, overloaded, verdicts = self.judged
        if overloaded or not self.model.is_random:
            return True
        if self.played == 1 < self.usual:
            return False
        met, setup = self.met, self.trials.setup
        is_near = any(each.value > _NEAR * each.target.limit for each in verdicts)
        if met and is_near and self.played * self.model.runs_played < self._runs_for_a_pass:
            return False
        tolerance = 0 if setup.replications else _TOLERANCE / sqrt(setup.effort)
        clear = (
            is_clear(verdict, times_of(verdict.target, self.measurement, control), tolerance)
            for verdict in self.missed or verdicts
        )
        return all(clear) if met else any(clear)

    @property
    def unsupported(self) -> str | None:
        """Why the runs are too few to trust a pass. A miss stands: an empty start only helps."""
        return self.model.why_unsteady() if self.met and not self.overloaded else None

    def longer(self) -> Model | None:
        """The model with as many runs as this choice needs, if it leaves those to us and has few.

        A queue takes longer to settle in a smaller pool.
        """
        longer = self.model.lengthened()
        is_much_longer = longer.runs_played > _MUCH_LONGER * self.model.runs_played
        if longer is self.model or not self.met or not (is_much_longer or self.unsupported):
            return None
        return replace(longer, ports=self.trials.model.ports)

    # Results

    def costs(self, replications: Sequence[int] | None = None) -> tuple[float, float]:
        """The cost of an hour and of a run, by default over the usual replications."""
        bills = self.measurement.bills
        numbers = range(self.usual) if replications is None else replications
        charged = [bills[number] for number in numbers if number in bills]
        return measure.costs(self.model, fixed_cost(self.model, self.slots), charged)

    def point(self, *, chosen: bool = False) -> Point:
        """The trial's figures, as a result shows them."""
        _, control, overloaded, verdicts = self.judged
        figures = self.measurement.of(None, control).figures(steady=not overloaded)
        hourly, per_run = self.costs()
        point = Point(
            slots=dict(self.slots),
            settings=self.settings,
            slot={name: port.slot for name, port in self.model.ports.items() if port.slot},
            cost=hourly,
            cost_per_month=hourly * measure.HOURS_A_MONTH,
            cost_per_run=per_run,
            wall=figures.wall,
            shares=figures.shares,
            shed=figures.shed,
            workloads=measure.by_workload(self.measurement, control, steady=not overloaded),
            tenants=measure.by_tenant(self.measurement, control, steady=not overloaded),
            overloaded=overloaded,
            verdicts=verdicts,
            likelihood=self.likelihood,
            replications=self.played,
            unsupported=self.unsupported,
        )
        if chosen or overloaded:
            return replace(point, outcome="chosen" if chosen else "overloaded")
        return replace(point, outcome="meets" if self.met else "misses") if verdicts else point

    def analysis(self) -> Analysis:
        """Its own run times, with the use of ports and ops in a few typical replications."""
        (experiment, demand, _), model, detailed = self.draws, self.model, self.measurement
        fewest = 1 if experiment.effort > _LONG else _FEWEST_IN_DETAIL
        count = min(self.played, experiment.within(_DETAIL_EFFORT, fewest).replications)
        if not detailed.detail.examples:
            numbers = measure.typical(self._scores if count < self.played else None, count)
            [detailed] = experiment.measure_all("Looking closer", [model], numbers, in_detail=True)
        whole = self.measurement, self.judged.control
        analysis = measure.analyse_model(model, detailed, demand, experiment.seed, whole=whole)
        if detailed.replications < self.played and not analysis.overloaded:
            few = formatting.counted(count, "replication")
            note = f"{ROUGHER}: they come from {few}."
            analysis = replace(analysis, notes=(*analysis.notes, note))
        return explained(analysis, model)
