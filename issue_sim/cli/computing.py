"""Where a command's long work runs: on this machine's cores, or on a Dask cluster."""

from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import TypedDict

from issue_sim.cli.outputs import require_extra
from issue_sim.cli.terminal import progress_bar
from issue_sim.errors import InputError, quoted
from issue_sim.measure.garbage import collected_rarely

_SECONDS_TO_CONNECT = 10


class Computing(TypedDict):
    """The options of `issue_sim.run`, `sweep` and `plan` that say where they work."""

    workers: int
    executor: Executor | None
    progress: Callable[[str, float], None] | None


@contextmanager
def computing(workers: int | None, dask: str | None) -> Iterator[Computing]:
    """What `--workers` and `--dask` ask for, with a progress bar on a terminal."""
    from issue_sim.measure.workers import cores

    with ExitStack() as stack:
        stack.enter_context(collected_rarely())
        executor, count = (None, cores()) if dask is None else stack.enter_context(_cluster(dask))
        progress = stack.enter_context(progress_bar())
        try:
            yield Computing(workers=workers or count, executor=executor, progress=progress)
        except BrokenExecutor:
            raise InputError("a worker died, perhaps for lack of memory; try --workers 1") from None


@contextmanager
def _cluster(address: str) -> Iterator[tuple[Executor, int]]:
    """The cluster as an executor, and the number of jobs that it runs at once."""
    require_extra("dask", "--dask")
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
