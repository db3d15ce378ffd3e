"""`issue-sim rehearse`."""

from typing import Annotated

from typer import Option

from issue_sim.cli import options
from issue_sim.cli.outputs import check_outputs, check_page, show
from issue_sim.cli.terminal import progress_bar, warn
from issue_sim.measure import formatting
from issue_spec import write_traces

_SECONDS_WORTH_A_WARNING = 30


def rehearse(
    file: options.File,
    speed: Annotated[
        float | None,
        Option(metavar="N", help="Run N times faster than life. Default: so as to take 10s."),
    ] = None,
    slots: options.Slots = None,
    settings: options.Set = None,
    traffic: options.Traffic = 1.0,
    html: options.Html = None,
    trace: options.TraceOut = None,
    as_json: options.Json = False,
    seed: options.Seed = 0,
    replications: Annotated[int, Option(min=1, metavar="N", help="Independent repeats.")] = 1,
    encoding: options.Encoding = None,
    columns: options.Columns = None,
    date_order: options.DateOrder = None,
    workflow: options.Workflow = None,
) -> None:
    """Play a model on the real runtime, beside its simulation."""
    from issue_sim.backends.speed import check_speed
    from issue_sim.planning import comparison
    from issue_sim.planning.sizes import parse_slots

    check_speed(speed)
    check_page(html)
    check_outputs(html, trace, inputs=[file, workflow])
    reading = options.read_options(encoding, columns, date_order, workflow)
    model = options.load_model(file, reading, settings, traffic)
    model = model.with_slots(parse_slots(slots or ()))
    seconds = comparison.simulated_seconds(model, seed) * (replications if model.is_random else 1)
    speed = speed or comparison.usual_speed(seconds)
    if seconds / speed > _SECONDS_WORTH_A_WARNING:
        warn(f"this will take about {formatting.duration(seconds / speed)}; Ctrl-C stops it")
    with progress_bar() as progress:
        result = comparison.compare(model, speed, seed, replications, progress)
    if trace is not None:
        write_traces(trace, result.traces)
    show(result, html, as_json=as_json)
