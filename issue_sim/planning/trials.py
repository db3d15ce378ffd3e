"""Trials: one choice each, played until it is clear whether it meets the targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, sqrt
from typing import NamedTuple

from issue_sim.errors import InputError
from issue_sim.formatting import counted
from issue_sim.measure import (
    FEWEST_CONTROLLED,
    HOURS_A_MONTH,
    MAX_REPLICATIONS,
    Control,
    ControlVariate,
    Demand,
    Experiment,
    Measurement,
    Workers,
    analyse_model,
    by_tenant,
    by_workload,
    control_for,
    costs,
    sample_without_limits,
    typical,
    without_limits,
)
from issue_sim.model import Floats, Model
from issue_sim.planning.axes import fixed_cost
from issue_sim.planning.conclusions import explained
from issue_sim.planning.targets import is_clear, judge, tail_of, times_of
from issue_sim.results import Analysis, Outcome, Point, Settings, Slots, Target, Verdict

# A choice whose true figure is nearer than this to its target may be judged either way.
_TOLERANCE = 0.02
_NEAR, _QUEUES_FOR_A_PASS = 0.8, 3000  # of the limit; lengths of a long queue
_LEAST_EFFORT, _MOST_EFFORT = 0.01, 10_000
_ERROR_OF_DEMAND = 0.01
_DETAIL_EFFORT, _LONG = 20_000, 50_000  # in ops
_FEWEST_IN_DETAIL = 3
_MUCH_LONGER = 1.5


@dataclass(frozen=True)
class Options:
    """How a question is played. `replications` is None unless the caller chose them."""

    workers: Workers
    seed: int = 0
    replications: int | None = None
    effort: float = 1

    def __post_init__(self) -> None:
        if not _LEAST_EFFORT <= self.effort <= _MOST_EFFORT:
            cause = f"choose from {_LEAST_EFFORT} to {_MOST_EFFORT:,}, not {self.effort:g}"
            raise InputError(cause, "effort")

    @property
    def tolerance(self) -> float:
        """By what share of a target's limit a verdict may be wrong."""
        return 0 if self.replications else _TOLERANCE / sqrt(self.effort)

    def experiment(self, model: Model, targets: Sequence[Target] = ()) -> Experiment:
        """The model's replications, in which all that the targets are about is measured."""
        waits = tuple(dict.fromkeys(target.port for target in targets if target.wait))
        return Experiment.of(model, self.seed, self.replications, self.workers, waits=waits)


class Draws(NamedTuple):
    """The replications that all choices at one level of traffic share."""

    experiment: Experiment
    demand: Demand
    variate: ControlVariate | None


class Part(NamedTuple):
    """The runs that arrive in a span of a history, counted from its first arrival."""

    whole: "Trials"
    begin_ns: int
    end_ns: int


class Trials:
    """All that has been played of one model's choices, so that nothing is played twice.

    Choices differ in their ports and their traffic. Any targets that they are judged against must
    be about the same figures as those given here. `spent` counts the ops played. If the model is
    a `part` of a history, what was played of the whole tells where to look.
    """

    def __init__(
        self, model: Model, targets: Sequence[Target], options: Options, part: Part | None = None
    ) -> None:
        self.model, self.options, self.part, self._targets = model, options, part, targets
        self.whole: Trials = part.whole if part else self
        self.experiment = options.experiment(model, targets)
        self.spent = 0.0
        self._sample: Measurement | None = None
        self._draws: dict[float, Draws] = {}
        self._played: dict[object, Measurement] = {}

    @property
    def sample(self) -> Measurement:
        """A few replications in which nothing waits."""
        if self._sample is None:
            self._sample = sample_without_limits(self.experiment, _ERROR_OF_DEMAND)
        return self._sample

    def draws(self, model: Model) -> Draws:
        """Those of the model, which is ours or a choice of it."""
        if model.traffic not in self._draws:
            options, experiment = self.options, self.experiment
            if model.traffic != self.model.traffic:
                experiment = options.experiment(model, self._targets)
            most = options.replications or MAX_REPLICATIONS
            variate = ControlVariate.of(experiment, most, options.effort)
            # A run's work is the same in any traffic, so one sample does for all.
            demand = Demand.of(experiment, self.sample if model.is_random else self._sample)
            self._draws[model.traffic] = Draws(experiment, demand, variate)
        return self._draws[model.traffic]

    def trial(
        self, model: Model, slots: Slots, settings: Settings, targets: Sequence[Target]
    ) -> "Trial":
        """The choice that these `slots` and `settings` name. It may not have been played yet."""
        measurement = self._played.setdefault((*slots.items(), *settings.items()), Measurement())
        return Trial(self, model, slots, settings, tuple(targets), measurement)

    def has(self, slots: Slots, settings: Settings) -> bool:
        """Whether this choice has been played."""
        return (*slots.items(), *settings.items()) in self._played

    def in_full(
        self, stage: str, choices: Sequence[Slots], settings: Settings, targets: Sequence[Target]
    ) -> Iterator["Trial"]:
        """Each choice of sizes on the usual replications, which all workers share out."""
        models = [self.model.with_slots(slots) for slots in choices]
        measurements = self.draws(self.model).experiment.measure_all(stage, models)
        for slots, model, measurement in zip(choices, models, measurements, strict=True):
            yield Trial(self, model, slots, settings, tuple(targets), measurement)

    def without_limits(self, targets: Sequence[Target]) -> "Trial":
        """The model in which no port holds anything back."""
        known = Measurement() if self.model.is_random else self.sample
        measurement = self._played.setdefault(None, known)
        return Trial(self, without_limits(self.model), {}, {}, tuple(targets), measurement)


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
    targets: tuple[Target, ...]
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
            self.trials.spent += more * experiment.effort

    def look(self) -> None:
        """Play enough for a guess. One replication does if it is long, or to show an overload."""
        experiment, demand, _ = self.draws
        one_will_do = experiment.effort > _LONG or demand.exceeds(self.model)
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
        in_full = in_full or any(verdict.likelihood is None for verdict in self.verdicts)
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
        _, demand, variate = self.draws
        if variate is None or demand.exceeds(self.model):
            return None
        return variate.scores(self.model, demand, tail_of(self.targets, self.measurement))

    @property
    def _judged(self) -> _Judgement:
        if self._judgement is None or self._judgement.replications != self.played:
            control = control_for(self._scores, self.played)
            overloaded = bool(self.draws.demand.overloaded_ports(self.model, self.measurement))
            verdicts = tuple(
                judge(target, times_of(target, self.measurement, control), overloaded=overloaded)
                for target in self.targets
            )
            self._judgement = _Judgement(self.played, control, overloaded, verdicts)
        return self._judgement

    @property
    def control(self) -> Control | None:
        """What corrects its figures for how crowded its replications' arrivals were."""
        return self._judged.control

    @property
    def overloaded(self) -> bool:
        return self._judged.overloaded

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        return self._judged.verdicts

    @property
    def met(self) -> bool:
        return all(verdict.met for verdict in self.verdicts)

    @property
    def likelihood(self) -> float | None:
        """The chance that all targets are met, at the least that their own chances allow."""
        chances = [each.likelihood for each in self.verdicts if each.likelihood is not None]
        if not chances or not (self.met or len(chances) == len(self.verdicts)):
            return None
        return max(0.0, 1 - sum(1 - chance for chance in chances))

    @property
    def excess(self) -> float:
        """The most by which a figure is over its limit, as a share of that limit."""
        if self.overloaded:
            return inf
        missed = [(each.value, each.target.limit) for each in self.verdicts if not each.met]
        return max((value / limit - 1 if limit else inf for value, limit in missed), default=0)

    @cached_property
    def _runs_for_a_pass(self) -> float:
        """Work that varies much makes rare long queues. Runs that missed them look safe, and sure.

        Such a queue lasts about cv^2 load / (1 - load)^2 runs, where cv is that of a run's work.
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
        if self.overloaded or not self.model.is_random:
            return True
        if self.played == 1 < self.usual:
            return False
        met, tolerance = self.met, self.trials.options.tolerance
        is_near = any(each.value > _NEAR * each.target.limit for each in self.verdicts)
        if met and is_near and self.played * self.model.runs_played < self._runs_for_a_pass:
            return False
        clear = (
            is_clear(verdict, times_of(verdict.target, self.measurement, self.control), tolerance)
            for verdict in self.verdicts
            if verdict.met == met
        )
        return all(clear) if met else any(clear)

    @property
    def unsupported(self) -> str | None:
        """Why the runs played are too few to trust. A miss stands, as an empty start flatters."""
        if self.overloaded or not self.met:
            return None
        return self.model.why_unsteady()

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
        """Of an hour and of a run. However long each is played, all choices pay for the same."""
        bills = self.measurement.bills
        numbers = range(self.usual) if replications is None else replications
        charged = [bills[number] for number in numbers if number in bills]
        return costs(self.model, fixed_cost(self.model, self.slots), charged)

    def point(self, outcome: Outcome | None = None) -> Point:
        """All its figures. The `outcome` is given if it was chosen."""
        measurement, control, steady = self.measurement, self.control, not self.overloaded
        figures = measurement.of(None, control).figures(steady=steady)
        if outcome is None and self.overloaded:
            outcome = "overloaded"
        elif outcome is None and self.targets:
            outcome = "meets" if self.met else "misses"
        hourly, per_run = self.costs()
        return Point(
            slots=dict(self.slots),
            cost=hourly,
            cost_per_month=hourly * HOURS_A_MONTH,
            cost_per_run=per_run,
            wall=figures.wall,
            shares=figures.shares,
            overloaded=self.overloaded,
            verdicts=self.verdicts,
            workloads=by_workload(measurement, control, steady=steady),
            outcome=outcome,
            likelihood=self.likelihood,
            replications=self.played,
            settings=self.settings,
            shed=figures.shed,
            tenants=by_tenant(measurement, control, steady=steady),
            slot={name: port.slot for name, port in self.model.ports.items() if port.slot},
            unsupported=self.unsupported,
        )

    def analysis(self, stage: str) -> Analysis:
        """Its own run times, with the use of ports and ops in a few typical replications."""
        experiment, demand, _ = self.draws
        fewest = 1 if experiment.effort > _LONG else _FEWEST_IN_DETAIL
        count = min(self.played, experiment.within(_DETAIL_EFFORT, fewest).replications)
        numbers = typical(self._scores if count < self.played else None, count)
        detailed = self.measurement
        if not detailed.detail.examples:
            [detailed] = experiment.measure_all(stage, [self.model], numbers, in_detail=True)
        whole = self.measurement, self.control
        analysis = analyse_model(self.model, detailed, demand, experiment.seed, whole=whole)
        analysis = explained(analysis, self.model)
        if detailed.replications == self.played or analysis.overloaded:
            return analysis
        few = counted(count, "replication")
        note = f"The figures of ports and ops are rougher: they come from {few}."
        return replace(analysis, notes=(*analysis.notes, note))
