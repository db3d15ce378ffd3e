"""The commands that answer a question about a model, a history or traces."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import issue_sim
import issue_spec
from issue_sim.cli import options, outputs
from issue_sim.cli.options import Effort, Json, Reading, Repeated, Simulation, Targets, Varied
from issue_sim.errors import InputError
from issue_sim.formatting import duration
from issue_spec.atomic_write import atomic_write
from issue_spec.limits import NS_PER_SECOND

if TYPE_CHECKING:
    from issue_sim.inputs.traces import Recording
    from issue_sim.planning.trials import Keywords

_NEIGHBOURS_FOR_A_CURVE = 3
_USUAL_SECONDS, _SECONDS_WORTH_A_WARNING = 10, 30  # of a rehearsal


def _vary(model: "issue_sim.Model", texts: Repeated) -> dict[str, Sequence[Any]]:
    from issue_sim.planning.axes import parse_vary

    return parse_vary(model, texts or ())


def _any_meets(result: issue_sim.Sweep | issue_sim.Study) -> bool:
    return not result.unsupported and any(point.met for point in result.points)


def run(
    asked: Simulation,
    gains: Annotated[bool, Option(help="Simulate one more slot, and faster ops.")] = True,
    trace: options.TraceOut = None,
) -> None:
    """Say how long runs take, and what limits them."""
    with asked.started(trace) as (model, how):
        analysis = issue_sim.run(model, gains=gains, **how)
    if trace is not None:
        played = model.with_slots(asked.sizes).lengthened()
        issue_spec.write_traces(trace, issue_sim.simulate(played, asked.seed))
    asked.output.show(analysis)


def sweep(*, vary: Varied = None, targets: Targets = None, asked: Simulation) -> None:
    """Give the run times at each of several port sizes.

    With targets, it exits 1 if no size meets them.
    """
    analyse = asked.output.html is not None
    with asked.started() as (model, how):
        curve = issue_sim.sweep(model, _vary(model, vary), targets or (), analyse=analyse, **how)
    asked.output.show(curve, is_met=_any_meets(curve))


def plan(
    *,
    targets: Targets = None,
    vary: Varied = None,
    exhaustive: Annotated[
        bool, Option("--exhaustive", help="Try every cheaper size, however long it takes.")
    ] = False,
    effort: Effort = 1.0,
    asked: Simulation,
) -> None:
    """Find the cheapest slots that meet the targets.

    Without --vary, it sizes every bounded port that --slots does not fix. If no sizes meet the
    targets, it says why and exits 1.
    """
    wanted, reach = targets or (), _NEIGHBOURS_FOR_A_CURVE if asked.output.html else 1
    with asked.started() as (model, how):
        sizes = _vary(model, vary)
        answer = issue_sim.plan(
            model, wanted, sizes, neighbours=reach, exhaustive=exhaustive, effort=effort, **how
        )
    asked.output.show(answer, is_met=answer.feasible)


def compare(
    *,
    variants: Annotated[
        Repeated,
        Option("--variant", metavar="'NAME: KEY=VALUE; ...'", help="A change to try. Repeatable."),
    ] = None,
    targets: Targets = None,
    asked: Simulation,
) -> None:
    """Say which of several changes is better, and what each costs or saves.

    A variant sets model keys, as in --variant 'more: ports.linux.slots=40'. With targets, it
    exits 1 if no variant meets them.
    """
    from issue_sim.planning.variants import parse_variants

    changes = parse_variants(variants or ())
    with asked.started() as (model, how):
        study = issue_sim.compare(model, changes, targets or (), **how)
    asked.output.show(study, is_met=_any_meets(study))


def headroom(*, targets: Targets = None, effort: Effort = 1.0, asked: Simulation) -> None:
    """Say how much more traffic the ports take before a target is missed.

    It exits 1 if the targets are missed however little traffic there is.
    """
    with asked.started() as (model, how):
        study = issue_sim.headroom(model, targets or (), effort=effort, **how)
    asked.output.show(study, is_met=study.traffic is not None)


def tradeoff(
    *, levels: Targets = None, vary: Varied = None, effort: Effort = 1.0, asked: Simulation
) -> None:
    """Say what each level of service costs.

    Each --target is a level. With none, it takes five of the p95. It exits 1 if no sizes meet any.
    """
    with asked.started() as (model, how):
        study = issue_sim.tradeoff(model, levels or (), _vary(model, vary), effort=effort, **how)
    asked.output.show(study, is_met=bool(study.points))


def rehearse(
    asked: options.Inquiry,
    speed: Annotated[
        float | None,
        Option(metavar="N", help="Run N times faster than life. Default: so as to take 10s."),
    ] = None,
    trace: options.TraceOut = None,
    replications: Annotated[int, Option(min=1, metavar="N", help="Independent repeats.")] = 1,
) -> None:
    """Play a model on the real runtime, beside its simulation."""
    from issue_sim.backends.rehearsal import MAX_SPEED, check_speed
    from issue_sim.planning.analyses import rehearsal

    check_speed(speed)
    model = asked.load(trace).with_slots(asked.sizes).lengthened()
    end_ns = max(each.started_ns + each.wall_ns for each in issue_sim.simulate(model, asked.seed))
    seconds = end_ns / NS_PER_SECOND * (replications if model.is_random else 1)
    speed = speed or min(MAX_SPEED, max(1.0, float(f"{seconds / _USUAL_SECONDS:.2g}")))
    if seconds / speed > _SECONDS_WORTH_A_WARNING:
        outputs.warn(f"this will take about {duration(seconds / speed)}; Ctrl-C stops it")
    with outputs.progress_bar() as bar:
        how: Keywords = {"seed": asked.seed, "replications": replications, "progress": bar}
        result, traces = rehearsal(model, speed, **how)
    if trace is not None:
        issue_spec.write_traces(trace, traces)
    asked.output.show(result)


def report(
    files: options.Traces,
    output: options.Output,
    perfetto: Annotated[
        Path | None, Option(metavar="OUT", help="Write Chrome trace events, for Perfetto.")
    ] = None,
) -> None:
    """Analyse recorded runs, as `run` does simulated ones."""
    from issue_sim.planning.analyses import report_on

    output.check(perfetto, inputs=files)
    runs: Iterable[Recording] = _read(files) if perfetto is None else list(_read(files))
    analysis = report_on(runs, files[0].stem)
    if perfetto is not None:
        issue_sim.write_perfetto(perfetto, (run.trace for run in runs))
    output.show(analysis)


def _read(files: list[Path]) -> Iterator["Recording"]:
    from issue_sim.inputs.traces import on_one_clock, read_recordings

    with outputs.progress_bar() as progress:
        for run in on_one_clock(read_recordings(files)):
            _, file, number = run
            if file and number % 100 == 1:
                progress(f"Reading {file.name}: {number:,} runs", files.index(file) / len(files))
            yield run


def fit(
    records: options.Records,
    *,
    output: Annotated[
        Path, Option("--output", "-o", metavar="MODEL", help="The file to write: .toml or .json.")
    ],
    force: Annotated[bool, Option("--force", help="Replace MODEL if it exists.")] = False,
    every_op: Annotated[
        bool, Option("--every-op", help="Keep similar ops apart, however long the model gets.")
    ] = False,
    as_json: Json = False,
    seed: options.Seed = 0,
    replications: options.Replications = None,
    reading: Reading,
) -> None:
    """Make a model from recorded runs."""
    from issue_sim.model.files import files_read

    def check(inputs: Iterable[Path | None]) -> None:
        outputs.check_outputs(output, inputs=inputs)
        if output.exists() and not force:
            raise InputError("this file exists; choose another name, or add --force", file=output)

    check([*records, reading.workflow])
    if (suffix := output.suffix.lower()) not in (".toml", ".json", ""):
        raise InputError("a model's name ends in .toml, or in .json", file=output)
    with files_read() as paths:
        fitted = issue_sim.fit(
            records, every_op=every_op, seed=seed, replications=replications, **reading.keywords()
        )
    with atomic_write(output) as file:
        file.write(json.dumps(fitted.keys, indent=2) + "\n" if suffix == ".json" else fitted.toml)
        check(paths)  # Records name other files, and the output may have been made meanwhile.
    if as_json:
        outputs.print_json({"output": str(output), **fitted.to_dict()})
    else:
        outputs.print_fit(fitted, output)


def backtest(records: options.Records, *, as_json: Json = False, reading: Reading) -> None:
    """Predict each recorded run from the others."""
    result = issue_sim.backtest(records, **reading.keywords())
    if as_json:
        outputs.print_json(result.to_dict())
    else:
        outputs.print_backtest(result)
