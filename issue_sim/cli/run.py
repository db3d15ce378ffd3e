"""`issue-sim run`."""

from typing import Annotated

from typer import Option

import issue_sim
from issue_sim.cli import options
from issue_sim.cli.computing import computing
from issue_sim.cli.outputs import check_outputs, check_page, show
from issue_spec import write_traces


def run(
    file: options.File,
    slots: options.Slots = None,
    settings: options.Set = None,
    traffic: options.Traffic = 1.0,
    gains: Annotated[bool, Option(help="Simulate one more slot, and faster ops.")] = True,
    html: options.Html = None,
    trace: options.TraceOut = None,
    as_json: options.Json = False,
    seed: options.Seed = 0,
    replications: options.Replications = None,
    workers: options.Workers = None,
    dask: options.Dask = None,
    encoding: options.Encoding = None,
    columns: options.Columns = None,
    date_order: options.DateOrder = None,
    workflow: options.Workflow = None,
) -> None:
    """Say how long runs take, and what limits them."""
    from issue_sim.planning.sizes import parse_slots

    check_page(html)
    check_outputs(html, trace, inputs=[file, workflow])
    reading = options.read_options(encoding, columns, date_order, workflow)
    model = options.load_model(file, reading, settings, traffic)
    model = model.with_slots(parse_slots(slots or ()))
    with computing(workers, dask) as where:
        analysis = issue_sim.run(model, gains=gains, seed=seed, replications=replications, **where)
    if trace is not None:
        write_traces(trace, issue_sim.simulate(model, seed))
    show(analysis, html, as_json=as_json)
