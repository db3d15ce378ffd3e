"""`issue-sim plan`."""

from typing import Annotated

from typer import Exit, Option

import issue_sim
from issue_sim.cli import options
from issue_sim.cli.computing import computing
from issue_sim.cli.outputs import check_outputs, check_page, show

_NEIGHBOURS_FOR_A_CURVE = 3


def plan(
    file: options.File,
    targets: options.Targets = None,
    vary: options.Vary = None,
    slots: options.Slots = None,
    settings: options.Set = None,
    traffic: options.Traffic = 1.0,
    exhaustive: Annotated[
        bool, Option("--exhaustive", help="Try every cheaper size, however long it takes.")
    ] = False,
    effort: options.Effort = 1.0,
    html: options.Html = None,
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
    """Find the cheapest slots that meet the targets.

    Without --vary, it sizes every bounded port that --slots does not fix. If no sizes meet the
    targets, it says why and exits 1.
    """
    from issue_sim.planning.settings import parse_vary
    from issue_sim.planning.sizes import parse_slots

    check_page(html)
    check_outputs(html, inputs=[file, workflow])
    fixed = parse_slots(slots or ())
    reading = options.read_options(encoding, columns, date_order, workflow)
    model = options.load_model(file, reading, settings, traffic)
    with computing(workers, dask) as where:
        answer = issue_sim.plan(
            model,
            targets or (),
            parse_vary(model, vary or ()),
            slots=fixed,
            neighbours=_NEIGHBOURS_FOR_A_CURVE if html else 1,
            exhaustive=exhaustive,
            effort=effort,
            seed=seed,
            replications=replications,
            **where,
        )
    show(answer, html, as_json=as_json)
    if not answer.feasible:
        raise Exit(1)
