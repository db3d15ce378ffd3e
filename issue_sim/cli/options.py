"""Arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

from typer import Argument, Option

from issue_sim.errors import InputError, quoted

if TYPE_CHECKING:
    from issue_sim.model import Model

File = Annotated[
    Path,
    Argument(
        metavar="FILE",
        help="A model, a task table, a WfFormat instance, or the record of ninja, dbt or GitHub.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON, with times in seconds, and no more.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="The same seed gives the same result.")]
Replications = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Independent repeats. Default: as suits the model's size."),
]
Slots = Annotated[
    list[str] | None,
    Option("--slots", metavar="PORT=N", help="Give a port N slots, or PORT=open. Repeatable."),
]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a key, as in ops.test.count=12. Repeatable."),
]
Traffic = Annotated[
    float, Option(metavar="F", help="F times as many runs arrive, in the same pattern.")
]
Vary = Annotated[
    list[str] | None,
    Option(
        "--vary",
        metavar="PORT=SIZES",
        help="Sizes to try, such as 1..64, 8..64:8 or 2,4,8. Repeatable.",
    ),
]
Targets = Annotated[
    list[str] | None,
    Option(
        "--target",
        metavar="TARGET",
        help="Such as 'p95<=20m', 'mean<=90s' or, for one workload, 'chat:p99<=5s'. Repeatable.",
    ),
]
Effort = Annotated[
    float, Option(metavar="F", help="Spend up to F times the usual work on a close call.")
]
Html = Annotated[Path | None, Option(metavar="OUT", help="Write a page with pictures.")]
TraceOut = Annotated[
    Path | None,
    Option("--trace", metavar="OUT", help="Write the first replication's traces as JSON Lines."),
]
Perfetto = Annotated[
    Path | None, Option(metavar="OUT", help="Write Chrome trace events, for Perfetto.")
]
Workers = Annotated[
    int | None, Option(min=1, metavar="N", help="The most processes to use. Default: one per core.")
]
Dask = Annotated[
    str | None, Option(metavar="ADDRESS", help="Simulate on the Dask cluster with this scheduler.")
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The file's encoding, if it is not UTF-8.")
]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="ROLE=HEADER", help="Name a task table's column. Repeatable."),
]
DateOrder = Annotated[
    str | None, Option(metavar="dmy|mdy|ymd", help="How a task table writes a date like 01/02/03.")
]
Workflow = Annotated[
    Path | None, Option(metavar="FILE", help="The YAML that GitHub Actions jobs were run from.")
]


class Reading(TypedDict):
    """The options of `issue_sim.load`, `fit` and `backtest` that say how to read a file."""

    encoding: str | None
    columns: dict[str, str]
    date_order: str | None
    workflow: Path | None


def read_options(
    encoding: str | None, columns: list[str] | None, date_order: str | None, workflow: Path | None
) -> Reading:
    """What `--encoding`, `--column`, `--date-order` and `--workflow` say about a file."""
    headers: dict[str, str] = {}
    for text in columns or ():
        role, equals, header = (part.strip() for part in text.partition("="))
        if not role or not equals:
            raise InputError("write ROLE=HEADER, as in name=Job", f"--column {quoted(text)}")
        if headers.setdefault(role.casefold(), header) != header:
            raise InputError(f"the role {quoted(role)} is given twice", "--column")
    return Reading(encoding=encoding, columns=headers, date_order=date_order, workflow=workflow)


def load_model(file: Path, reading: Reading, settings: list[str] | None, traffic: float) -> "Model":
    """The file's model, as `--set` and `--traffic` change it."""
    from issue_sim.inputs.loading import load
    from issue_sim.model import parse_settings, with_keys

    return with_keys(load(file, **reading), parse_settings(settings or ())).with_traffic(traffic)
