"""`issue-sim tradeoff`."""

from typing import Annotated

from typer import Exit, Option

import issue_sim
from issue_sim.cli import options
from issue_sim.cli.computing import computing
from issue_sim.cli.outputs import check_outputs, check_page, show


def tradeoff(
    file: options.File,
    levels: Annotated[
        list[str] | None,
        Option("--target", metavar="TARGET", help="A level, such as 'p95<=20m'. Repeatable."),
    ] = None,
    vary: options.Vary = None,
    slots: options.Slots = None,
    settings: options.Set = None,
    traffic: options.Traffic = 1.0,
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
    """Say what each level of service costs.

    Without --target, it takes five levels of the p95. It exits 1 if no sizes meet any.
    """
    from issue_sim.planning.settings import parse_vary
    from issue_sim.planning.sizes import parse_slots

    check_page(html)
    check_outputs(html, inputs=[file, workflow])
    reading = options.read_options(encoding, columns, date_order, workflow)
    model = options.load_model(file, reading, settings, traffic)
    with computing(workers, dask) as where:
        study = issue_sim.tradeoff(
            model,
            levels or (),
            parse_vary(model, vary or ()),
            effort=effort,
            slots=parse_slots(slots or ()),
            seed=seed,
            replications=replications,
            **where,
        )
    show(study, html, as_json=as_json)
    if not study.points:
        raise Exit(1)
