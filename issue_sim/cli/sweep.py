"""`issue-sim sweep`."""

from typer import Exit

import issue_sim
from issue_sim.cli import options
from issue_sim.cli.computing import computing
from issue_sim.cli.outputs import check_outputs, check_page, show


def sweep(
    file: options.File,
    vary: options.Vary = None,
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
    """Give the run times at each of several port sizes.

    With targets, it exits 1 if no size meets them.
    """
    from issue_sim.planning.settings import parse_vary
    from issue_sim.planning.sizes import parse_slots

    check_page(html)
    check_outputs(html, inputs=[file, workflow])
    fixed = parse_slots(slots or ())
    reading = options.read_options(encoding, columns, date_order, workflow)
    model = options.load_model(file, reading, settings, traffic)
    with computing(workers, dask) as where:
        curve = issue_sim.sweep(
            model,
            parse_vary(model, vary or ()),
            targets or (),
            slots=fixed,
            analyse=html is not None,
            seed=seed,
            replications=replications,
            **where,
        )
    show(curve, html, as_json=as_json)
    if not any(point.met for point in curve.points):
        raise Exit(1)
