"""`run`, `report` and `rehearse`: the analysis of simulated, recorded and rehearsed runs."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

from issue_sim import formatting
from issue_sim.backends.simulator import Playing
from issue_sim.inputs.traces import PortNames, Recording, as_recordings, on_one_clock
from issue_sim.measure import Demand, analyse_model, analyse_traces
from issue_sim.model import Model, Script
from issue_sim.planning.conclusions import conclude, explained, finished
from issue_sim.planning.trials import Keywords, set_up
from issue_sim.planning.what_if import with_what_ifs
from issue_sim.results import Analysis
from issue_spec import Trace

_CLOSE = 0.05


def run(model: Model, *, gains: bool = True, **options: Unpack[Keywords]) -> Analysis:
    """How long the model's runs take, where the time goes, and what would shorten them.

    `gains=False` skips simulating changes. `slots` resizes ports (None: unbounded), and `traffic`
    times as many runs arrive. The same `seed` gives the same result.

    The `replications` run in this process, in `workers` new ones, or on `executor`, of which
    `workers` then says how many jobs it can run at once. The result is the same in each case.
    `progress` is called with the stage's name and the fraction of it that is done.
    """
    with set_up(model, **options) as setup:
        model, experiment = setup.model, setup.experiment(setup.model)
        measured = experiment.measure("Simulating", model, in_detail=True)
        demand = Demand.of(experiment, measured)
        analysis = explained(analyse_model(model, measured, demand, setup.seed), model)
        if not analysis.overloaded:
            analysis = with_what_ifs(analysis, experiment, measured, gains=gains)
        return finished(analysis, model)


def report(traces: Iterable[Trace], *, name: str | None = None) -> Analysis:
    """The analysis that `run` gives, of recorded runs. `name` titles runs that have none."""
    return report_on(on_one_clock(as_recordings(traces)), name)


def report_on(recordings: Iterable[Recording], name: str | None) -> Analysis:
    """`report` for runs that are on one clock already. They are read once, in any order."""
    ports = PortNames()
    runs = (
        (ports.renamed(trace), f"{file}, run {number}" if file else f"run {number}")
        for trace, file, number in recordings
    )
    analysis = analyse_traces(runs, name)
    return replace(analysis, conclusion=conclude(analysis))


def rehearsal(
    model: Model, speed: float, **options: Unpack[Keywords]
) -> tuple[Analysis, list[Trace]]:
    """Simulate, and then play the same draws on the real runtime. The traces are of the first."""
    from issue_sim.backends.rehearsal import rehearse_runs  # Only this needs the runtime.

    first: list[Trace] = []

    def rehearse(script: Script) -> Playing:
        playing = rehearse_runs(script, speed)
        first.extend(() if first else [trace for _, trace in playing.runs])
        return playing

    with set_up(model, **options) as setup:
        model, experiment = setup.model, setup.experiment(setup.model)
        measured = experiment.measure("Simulating", model, in_detail=True)
        demand = Demand.of(experiment, measured)
        simulated = analyse_model(model, measured, demand, setup.seed)
        measured = replace(experiment, play=rehearse).measure("Rehearsing", model, in_detail=True)
        real = analyse_model(model, measured, demand, setup.seed, "rehearsed")
    simulated, real = (finished(explained(each, model), model) for each in (simulated, real))
    if simulated.wall.mean and not real.overloaded:
        note = _about_lateness(real.wall.mean / simulated.wall.mean - 1, speed)
        real = replace(real, notes=(note, *real.notes))
    return replace(real, speed=speed, simulated=simulated), first


def _about_lateness(error: float, speed: float) -> str:
    how = f"{formatting.percent(abs(error))} {'below' if error < 0 else 'above'}"
    sentence = f"The rehearsal's mean is {how} the simulation's."
    if error > _CLOSE and speed > 1:
        sentence += (
            f" At this speed a real millisecond counts as {formatting.duration(speed / 1000)},"
            " so late timers add up: try a lower --speed."
        )
    return sentence
