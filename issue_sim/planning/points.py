"""One choice of sizes, measured and judged."""

from collections.abc import Sequence
from dataclasses import dataclass

from issue_sim.measure.demand import Demand
from issue_sim.measure.experiment import Experiment, measured_runs
from issue_sim.measure.replications import Measurement
from issue_sim.measure.results import Analysis, Outcome, Point, Slots, Target
from issue_sim.model import Model
from issue_sim.planning.analysis import analyse_model, by_workload
from issue_sim.planning.sizes import cost_of
from issue_sim.planning.targets import allows, is_lost, judge, value_of


@dataclass(frozen=True)
class Question:
    """Do these sizes meet the targets, on the experiment's draws?"""

    experiment: Experiment
    demand: Demand
    targets: tuple[Target, ...]

    def points(self, stage: str, choices: Sequence[Slots]) -> list[Point]:
        """Each choice of sizes, measured in full."""
        models = [self.experiment.model.with_slots(slots) for slots in choices]
        measurements = self.experiment.measure_all(stage, models)
        return [self.point(*pair) for pair in zip(choices, measurements, strict=True)]

    def point(self, slots: Slots, measurement: Measurement) -> Point:
        """The figures and verdicts of what was measured at these sizes."""
        model = self.experiment.model
        overloaded = bool(self.demand.overloaded_ports(model.with_slots(slots), measurement))
        figures = measurement.of().figures(steady=not overloaded)
        verdicts = tuple(
            judge(target, measurement.of(target.workload), overloaded=overloaded)
            for target in self.targets
        )
        met = all(verdict.met for verdict in verdicts)
        outcome: Outcome | None = ("meets" if met else "misses") if verdicts else None
        return Point(
            slots=dict(slots),
            cost=cost_of(model, slots),
            wall=figures.wall,
            shares=figures.shares,
            overloaded=overloaded,
            verdicts=verdicts,
            outcome="overloaded" if overloaded else outcome,
            replications=measurement.replications,
            workloads=by_workload(measurement, steady=not overloaded),
        )

    def examine(self, stage: str, slots: Slots) -> tuple[Point, Analysis]:
        """One choice of sizes, measured in full and in detail."""
        model = self.experiment.model.with_slots(slots)
        measured = self.experiment.measure(stage, model, in_detail=True)
        analysis = analyse_model(model, measured, self.demand, self.experiment.seed)
        return self.point(slots, measured), analysis

    def meets(self, model: Model) -> bool:
        """Whether this variant meets the targets, measuring no more than it takes to tell."""
        [screened] = self.experiment.screen([model], self.is_lost)
        return self.is_met(*screened)

    def is_lost(self, so_far: Measurement) -> bool:
        """Whether some target is missed whatever the remaining replications bring."""
        model, replications = self.experiment.model, self.experiment.replications
        return any(
            is_lost(
                each, so_far.of(each.workload), replications * measured_runs(model, each.workload)
            )
            for each in self.targets
        )

    def allows(self, measurement: Measurement) -> bool:
        """Whether these run times are within every target."""
        return all(allows(t, value_of(t, measurement.of(t.workload))) for t in self.targets)

    def is_met(self, model: Model, measurement: Measurement) -> bool:
        """`point(...).met` without the figures. A measurement that was cut short is a miss."""
        return (
            measurement.replications == self.experiment.replications
            and self.allows(measurement)
            and not self.demand.overloaded_ports(model, measurement)
        )
