"""Files that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """A UTF-8 file that takes the place of `path` if the block ends well. Errors name `path`."""
    target = Path(os.path.realpath(path))
    temporary = target.parent / f".{os.urandom(8).hex()}.tmp"
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # A pipe takes no renaming.
            with open(path, "w", encoding="utf-8", newline="\n") as file:
                yield file
            return
        with open(temporary, "x", encoding="utf-8", newline="\n") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())  # Some file systems say only now that they are full.
        temporary.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, os.fspath(temporary)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    finally:
        if os.path.exists(temporary):
            temporary.unlink()
