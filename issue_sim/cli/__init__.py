"""The `issue-sim` command."""

import atexit
import gc
import os
import sys

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main() -> None:
    """Run the command that the process's arguments name, and exit."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Our arrays are too small to share out, and each idle thread spins as NumPy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(50_000)  # Importing makes many objects, and no garbage.
    atexit.register(gc.freeze)  # Spares the process a last search of everything for cycles.
    try:
        from issue_sim.cli.app import app

        app(prog_name="issue-sim")
    except ModuleNotFoundError as error:
        print(
            f"issue-sim: error: this needs {error.name}, which the light install leaves out;"
            " install the package with its dependencies",
            file=sys.stderr,
        )
        sys.exit(BAD_INPUT)
