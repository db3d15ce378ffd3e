"""`issue-sim compare`."""

from typing import Annotated

from typer import Exit, Option

import issue_sim
from issue_sim.cli import options
from issue_sim.cli.computing import computing
from issue_sim.cli.outputs import check_outputs, check_page, show


def compare(
    file: options.File,
    variants: Annotated[
        list[str] | None,
        Option("--variant", metavar="'NAME: KEY=VALUE; ...'", help="A change to try. Repeatable."),
    ] = None,
    targets: options.Targets = None,
    slots: options.Slots = None,
    settings: options.Set = None,
    traffic: options.Traffic = 1.0,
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
    """Say which of several changes is better, and what each costs or saves.

    A variant sets model keys, as in --variant 'more: ports.linux.slots=40'. With targets, it
    exits 1 if no variant meets them.
    """
    from issue_sim.planning.sizes import parse_slots
    from issue_sim.planning.variants.models import parse_variants

    check_page(html)
    check_outputs(html, inputs=[file, workflow])
    reading = options.read_options(encoding, columns, date_order, workflow)
    model = options.load_model(file, reading, settings, traffic)
    with computing(workers, dask) as where:
        study = issue_sim.compare(
            model,
            parse_variants(variants or ()),
            targets or (),
            slots=parse_slots(slots or ()),
            seed=seed,
            replications=replications,
            **where,
        )
    show(study, html, as_json=as_json)
    if not any(point.met for point in study.points):
        raise Exit(1)
