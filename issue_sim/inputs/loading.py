"""Any input file, to a model or to recorded runs."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from issue_sim.errors import InputError
from issue_sim.inputs.tables import read_table
from issue_sim.inputs.wfformat import is_wfformat, read_wfformat
from issue_sim.model.building import from_dict
from issue_sim.model.files import ReadOptions, parse_json, parse_toml, read_text
from issue_sim.model.parts import Model
from issue_sim.model.recorded import Records, replay

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_TRACE_SUFFIXES = (".jsonl", ".ndjson")
_SHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_TRACE_LINE = re.compile(rb'\{[^\n]*"wall_ns"\s*:\s*\d')
_TRACE_HEAD_BYTES = 4_096


def load(
    path: str | PathLike[str],
    *,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    date_order: str | None = None,
) -> Model:
    """Read a model, or the replay of a WfFormat instance or a task table.

    For a table, `columns` maps roles to headers, and `date_order` is "dmy", "mdy" or "ymd".
    Raises `InputError`, which names the file, the place and the cause.
    """
    options = ReadOptions.of(encoding, columns, date_order)
    with _naming(path):
        content = _read(Path(path), options)
        if isinstance(content, Records):
            return replay(content)
        model = from_dict(content)
        return model if model.name else replace(model, name=Path(path).stem)


def read_records(path: str | PathLike[str], options: ReadOptions | None = None) -> Records:
    """Read the runs in a WfFormat instance or a task table. Raises `InputError`."""
    with _naming(path):
        content = _read(Path(path), options or ReadOptions())
        if not isinstance(content, Records):
            raise InputError("expected recorded runs: traces, a WfFormat instance or a task table")
        return content


def holds_traces(path: str | PathLike[str]) -> bool:
    """Whether this is a file for `issue_spec.read_traces` and not for `read_records`."""
    path = Path(path)
    if path.suffix.lower() in _TRACE_SUFFIXES:
        return True
    try:
        if path.suffix.lower() == ".toml" or not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as file:
            return bool(_TRACE_LINE.search(file.read(_TRACE_HEAD_BYTES)))
    except OSError:
        return False


@contextmanager
def _naming(path: str | PathLike[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise error.in_file(path) from None


def _read(path: Path, options: ReadOptions) -> Records | Any:
    """Recorded runs, or the plain data of what should be a model."""
    suffix = path.suffix.lower()
    if suffix in _SHEET_SUFFIXES:
        raise InputError("a workbook cannot be read; save the sheet as CSV UTF-8")
    if holds_traces(path):
        raise InputError("this is a file of traces: 'report' analyses it and 'fit' makes a model")
    text = read_text(path, options.encoding)
    if suffix in _TABLE_SUFFIXES:
        return read_table(text, path.stem, options)
    if suffix == ".json" or (suffix != ".toml" and re.match(r"\s*\{", text)):
        data = parse_json(text)
        return read_wfformat(data, path.name) if is_wfformat(data) else data
    if suffix not in (".toml", ""):
        raise InputError("expected a name that ends in .toml, .json, .csv or .tsv")
    return parse_toml(text)
