"""The commands that ask the planner about a model."""

from typing import Annotated

from typer import Exit, Option

import issue_sim
from issue_sim.cli import options
from issue_sim.cli.computing import Simulation
from issue_sim.cli.model_file import ModelFile
from issue_sim.cli.outputs import Output
from issue_spec import write_traces

MISSED = 1
_NEIGHBOURS_FOR_A_CURVE = 3


def run(
    *,
    source: ModelFile,
    gains: Annotated[bool, Option(help="Simulate one more slot, and faster ops.")] = True,
    trace: options.TraceOut = None,
    output: Output,
    simulation: Simulation,
) -> None:
    """Say how long runs take, and what limits them."""
    output.check(trace, inputs=source.paths)
    model = source.load().with_slots(source.sizes)
    with simulation.started() as how:
        analysis = issue_sim.run(model, gains=gains, **how)
    if trace is not None:
        write_traces(trace, issue_sim.simulate(model, simulation.seed))
    output.show(analysis)


def sweep(
    *,
    vary: options.Vary = None,
    targets: options.Targets = None,
    source: ModelFile,
    output: Output,
    simulation: Simulation,
) -> None:
    """Give the run times at each of several port sizes.

    With targets, it exits 1 if no size meets them.
    """
    from issue_sim.planning.settings import parse_vary

    output.check(inputs=source.paths)
    model = source.load()
    with simulation.started() as how:
        curve = issue_sim.sweep(
            model,
            parse_vary(model, vary or ()),
            targets or (),
            slots=source.sizes,
            analyse=output.html is not None,
            **how,
        )
    output.show(curve)
    if not any(point.met for point in curve.points):
        raise Exit(MISSED)


def plan(
    *,
    targets: options.Targets = None,
    vary: options.Vary = None,
    exhaustive: Annotated[
        bool, Option("--exhaustive", help="Try every cheaper size, however long it takes.")
    ] = False,
    effort: options.Effort = 1.0,
    source: ModelFile,
    output: Output,
    simulation: Simulation,
) -> None:
    """Find the cheapest slots that meet the targets.

    Without --vary, it sizes every bounded port that --slots does not fix. If no sizes meet the
    targets, it says why and exits 1.
    """
    from issue_sim.planning.settings import parse_vary

    output.check(inputs=source.paths)
    model = source.load()
    with simulation.started() as how:
        answer = issue_sim.plan(
            model,
            targets or (),
            parse_vary(model, vary or ()),
            slots=source.sizes,
            neighbours=_NEIGHBOURS_FOR_A_CURVE if output.html else 1,
            exhaustive=exhaustive,
            effort=effort,
            **how,
        )
    output.show(answer)
    if not answer.feasible:
        raise Exit(MISSED)


def compare(
    *,
    variants: Annotated[
        list[str] | None,
        Option("--variant", metavar="'NAME: KEY=VALUE; ...'", help="A change to try. Repeatable."),
    ] = None,
    targets: options.Targets = None,
    source: ModelFile,
    output: Output,
    simulation: Simulation,
) -> None:
    """Say which of several changes is better, and what each costs or saves.

    A variant sets model keys, as in --variant 'more: ports.linux.slots=40'. With targets, it
    exits 1 if no variant meets them.
    """
    from issue_sim.planning.variants.models import parse_variants

    output.check(inputs=source.paths)
    model, changes = source.load(), parse_variants(variants or ())
    with simulation.started() as how:
        study = issue_sim.compare(model, changes, targets or (), slots=source.sizes, **how)
    output.show(study)
    if not any(point.met for point in study.points):
        raise Exit(MISSED)


def headroom(
    *,
    targets: options.Targets = None,
    effort: options.Effort = 1.0,
    source: ModelFile,
    output: Output,
    simulation: Simulation,
) -> None:
    """Say how much more traffic the ports take before a target is missed.

    It exits 1 if the targets are missed however little traffic there is.
    """
    output.check(inputs=source.paths)
    model = source.load()
    with simulation.started() as how:
        study = issue_sim.headroom(model, targets or (), effort=effort, slots=source.sizes, **how)
    output.show(study)
    if study.traffic is None:
        raise Exit(MISSED)


def tradeoff(
    *,
    levels: Annotated[
        list[str] | None,
        Option("--target", metavar="TARGET", help="A level, such as 'p95<=20m'. Repeatable."),
    ] = None,
    vary: options.Vary = None,
    effort: options.Effort = 1.0,
    source: ModelFile,
    output: Output,
    simulation: Simulation,
) -> None:
    """Say what each level of service costs.

    Without --target, it takes five levels of the p95. It exits 1 if no sizes meet any.
    """
    from issue_sim.planning.settings import parse_vary

    output.check(inputs=source.paths)
    model = source.load()
    with simulation.started() as how:
        ranges = parse_vary(model, vary or ())
        study = issue_sim.tradeoff(
            model, levels or (), ranges, effort=effort, slots=source.sizes, **how
        )
    output.show(study)
    if not study.points:
        raise Exit(MISSED)
