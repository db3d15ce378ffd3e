"""The options that several commands share. Those that go together are a dataclass."""

from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import issue_sim
from issue_sim.backends import collected_rarely
from issue_sim.cli import FAILED, outputs
from issue_sim.errors import InputError, quoted

if TYPE_CHECKING:
    from issue_sim.model import Model
    from issue_sim.planning.trials import Keywords
    from issue_sim.reporting.outline import Reportable

_SECONDS_TO_CONNECT = 10

Repeated = list[str] | None
Records = Annotated[
    list[Path],
    Argument(metavar="RECORDS...", help="Traces, task tables, or the files of other engines."),
]
Traces = Annotated[list[Path], Argument(metavar="TRACES...", help="Trace files, JSON Lines.")]
Json = Annotated[bool, Option("--json", help="Print JSON, with times in seconds, and no more.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="The same seed gives the same result.")]
Replications = Annotated[
    int | None, Option(min=1, metavar="N", help="Independent repeats. Default: as suits the model.")
]
_SIZES = "Sizes to try, such as 1..64, 8..64:8 or 2,4,8; or KEY=VALUES. Repeatable."
Varied = Annotated[Repeated, Option("--vary", metavar="PORT=SIZES", help=_SIZES)]
_TARGETS = "Such as 'p95<=20m', 'linux.wait.p95<=5m' or 'chat:p99<=5s'. Repeatable."
Targets = Annotated[Repeated, Option("--target", metavar="TARGET", help=_TARGETS)]
Effort = Annotated[
    float, Option(metavar="F", help="Spend up to F times the usual work on a close call.")
]
TraceOut = Annotated[
    Path | None,
    Option("--trace", metavar="OUT", help="Write the first replication's traces as JSON Lines."),
]


@dataclass(frozen=True)
class Reading:
    """What a file cannot say for itself."""

    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The file's encoding, if it is not UTF-8.")
    ] = None
    columns: Annotated[
        Repeated,
        Option(
            "--column",
            metavar="ROLE=HEADER",
            help="Name a task table's column, or a sum such as 0.5+0.03*HEADER. Repeatable.",
        ),
    ] = None
    date_order: Annotated[
        str | None,
        Option(metavar="dmy|mdy|ymd", help="How a task table writes a date like 01/02/03."),
    ] = None
    workflow: Annotated[
        Path | None, Option(metavar="FILE", help="The YAML that GitHub Actions jobs were run from.")
    ] = None
    build_file: Annotated[
        Path | None, Option(metavar="FILE", help="A ninja log's build file, if not build.ninja.")
    ] = None
    cores: Annotated[
        int | None, Option(metavar="N", help="The recorded jobs shared a machine with N cores.")
    ] = None

    def keywords(self) -> dict[str, Any]:
        """The keyword arguments for `issue_sim.load`, `fit` and `backtest`."""
        headers: dict[str, str] = {}
        for text in self.columns or ():
            role, equals, header = (part.strip() for part in text.partition("="))
            if not role or not equals:
                raise InputError("write ROLE=HEADER, as in name=Job", f"--column {quoted(text)}")
            role, point, unit = role.partition(".")
            if headers.setdefault(role := role.casefold() + point + unit, header) != header:
                raise InputError(f"the role {quoted(role)} is given twice", "--column")
        return asdict(self) | {"columns": headers}


@dataclass(frozen=True)
class Output:
    """How a result is shown."""

    html: Annotated[Path | None, Option(metavar="OUT", help="Write a page with pictures.")] = None
    as_json: Json = False

    def check(self, other: Path | None, inputs: Sequence[Path]) -> None:
        """Refuse now if the page or the command's `other` output could not be written later."""
        if self.html is not None:
            outputs.require_extra("report", "--html")
        outputs.check_outputs(self.html, other, inputs=inputs)

    def show(self, result: "Reportable", *, is_met: bool = True) -> None:
        """Write any page, and print the result. Unless its targets are met, exit 1."""
        if self.html is not None:
            issue_sim.write_page(self.html, result)
        if self.as_json:
            outputs.print_json(result.to_dict())
        else:
            outputs.print_result(result)
        if not is_met:
            raise Exit(FAILED)


@dataclass(frozen=True, kw_only=True)
class Inquiry:
    """The files of a model or a history, the changes to it, and where the answer goes."""

    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="A model, or the files of a history.")
    ]
    slots: Annotated[
        Repeated, Option(metavar="PORT=N", help="Give a port N slots, or PORT=open. Repeatable.")
    ] = None
    settings: Annotated[
        Repeated,
        Option("--set", metavar="KEY=VALUE", help="Change a key: ops.test.count=12. Repeatable."),
    ] = None
    traffic: Annotated[
        float, Option(metavar="F", help="F times as many runs arrive, in the same pattern.")
    ] = 1.0
    reading: Reading
    output: Output
    seed: Seed = 0

    @cached_property
    def sizes(self) -> dict[str, int | None]:
        """The ports that `--slots` fixes."""
        from issue_sim.planning.axes import parse_slots

        return parse_slots(self.slots or ())

    def load(self, trace: Path | None = None) -> "Model":
        """The model, as `--set` and `--traffic` change it. No output may replace a file of it."""
        from issue_sim.model import parse_settings
        from issue_sim.model.files import files_read

        self.output.check(trace, inputs=())
        with files_read() as paths:  # Some files lead to others.
            model = issue_sim.load(self.files, **self.reading.keywords())
        self.output.check(trace, inputs=paths)
        return model.with_keys(parse_settings(self.settings or ())).with_traffic(self.traffic)


@dataclass(frozen=True, kw_only=True)
class Simulation(Inquiry):
    """A request to the planner, and where its replications are played."""

    replications: Replications = None
    workers: Annotated[
        int | None, Option(min=1, metavar="N", help="The most processes. Default: one per core.")
    ] = None
    dask: Annotated[
        str | None, Option(metavar="ADDRESS", help="Simulate on this Dask scheduler's cluster.")
    ] = None

    @contextmanager
    def started(self, trace: Path | None = None) -> Iterator[tuple["Model", "Keywords"]]:
        """The model and the planner's keywords. Any cluster and progress bar end with the block."""
        from issue_sim.measure import cores

        cluster = nullcontext((None, cores())) if self.dask is None else _cluster(self.dask)
        with collected_rarely(), cluster as (executor, count), outputs.progress_bar() as progress:
            progress("Reading", 0)
            model = self.load(trace)
            how: Keywords = {
                "slots": self.sizes,
                "seed": self.seed,
                "replications": self.replications,
                "workers": self.workers or count,
                "executor": executor,
                "progress": progress,
            }
            try:
                yield model, how
            except BrokenExecutor:
                cause = "a worker died, perhaps for lack of memory; try --workers 1"
                raise InputError(cause) from None


@contextmanager
def _cluster(address: str) -> Iterator[tuple[Executor, int]]:
    """The cluster as an executor, and the number of jobs that it runs at once."""
    outputs.require_extra("dask", "--dask")
    from distributed import Client, KilledWorker

    place = f"--dask {quoted(address)}"
    if not address.strip():  # Dask would start a cluster of its own.
        raise InputError("give a scheduler's address, such as tcp://127.0.0.1:8786", place)
    try:
        client = Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach the scheduler: {error}", place) from None
    with client:
        threads = sum(client.nthreads().values())  # type: ignore[no-untyped-call]
        if not threads:
            raise InputError("the cluster has no workers", place)
        if not all(client.run(find_spec, "issue_sim").values()):
            raise InputError("install issue-scheduler on every worker of the cluster", place)
        try:
            # Without `pure=False`, Dask would take equal jobs for one.
            yield client.get_executor(pure=False), threads  # type: ignore[no-untyped-call]
        except (CancelledError, KilledWorker) as error:
            raise InputError(f"the cluster gave up a job: {error!r}", place) from None
