"""Any input, to a model or to a history: which reader takes which file."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from issue_sim.backends import collected_rarely
from issue_sim.errors import InputError, naming, quoted
from issue_sim.history.assembling import joined
from issue_sim.history.keys import from_keys
from issue_sim.history.records import FIRST_DATE_NS, History
from issue_sim.history.replay import replay
from issue_sim.inputs import note_on
from issue_sim.inputs.dbt import read_dbt
from issue_sim.inputs.github import is_github, pages_in, read_github
from issue_sim.inputs.ninja import read_ninja
from issue_sim.inputs.tables import read_table
from issue_sim.inputs.tables import sheet as sheets
from issue_sim.inputs.trace_history import history_of_traces
from issue_sim.inputs.traces import as_recordings, read_recordings
from issue_sim.inputs.wfformat import read_wfformat
from issue_sim.model import OPEN, Model
from issue_sim.model import from_dict as model_of_keys
from issue_sim.model.files import ReadOptions, json_items, parse_toml, read_text
from issue_spec import Trace

_Path = str | os.PathLike[str]
Source = _Path | Trace | Iterable[Any]
_Keys = dict[str, Any]  # those of a file that holds no jobs, and so should be a model

_UNNAMED = "recorded"
_JSON = (".json", ".jsonl", ".ndjson")
_NOT_TEXT = {
    (".xlsx", ".xls", ".ods", ".numbers"): "a workbook cannot be read; save the sheet as CSV UTF-8",
    (".gz", ".bz2", ".xz", ".zst", ".zip"): "this file is compressed; unpack it first",
    (".parquet",): "read Parquet with pandas or Polars, and give the frame to issue_sim.load",
    (".ninja",): "a build file has no times; name the .ninja_log beside it",
    (".yml", ".yaml"): "a model ends in .toml or .json, and a workflow goes after --workflow",
}
_NO_HISTORY = (
    "expected recorded runs: a task table, traces, or the files of ninja, dbt, GitHub Actions or"
    " WfFormat. A model cannot be fitted, or read beside other files"
)
_TRACE_KEYS = [re.compile(rb'"wall_ns"\s*:\s*\d'), re.compile(rb'"(?:issued|format)"\s*:')]
_HEAD_BYTES, _LONGEST_FIRST_LINE = 2**12, 2**26


def load(
    path: Source,
    *,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    date_order: str | None = None,
    workflow: _Path | None = None,
    cores: int | None = None,
    build_file: _Path | None = None,
) -> Model:
    """Read a model, or the replay of a history.

    `path` is a file, a folder or several, or traces, or the rows of a task table: mappings, or a
    frame of pandas or Polars. The keywords are the command's flags, and `columns` maps roles to
    headers. Raises `InputError`, which names the file, the place and the cause.
    """
    options = ReadOptions.of(encoding, columns, date_order, workflow, cores, build_file)
    content = _read(path, options)
    if isinstance(content, History):
        return replay(_on_cores(content, options.cores))
    if options.cores:
        raise InputError("it is for a history; a model takes --set ports.NAME.cores=N", "--cores")
    file, keys = content
    with naming(file):
        return from_dict({"name": file.stem, **keys})


def from_dict(data: Mapping[str, Any]) -> Model:
    """The model with these keys, which are those of a model file. Raises `InputError`."""
    if isinstance(data, Mapping) and "recorded" in data:
        return from_keys(data)
    return model_of_keys(data)


def read_history(source: Source, options: ReadOptions | None = None) -> History:
    """One history of all that `load` takes but a model. Raises `InputError` or `TraceError`."""
    content = _read(source, options := options or ReadOptions())
    if not isinstance(content, History):
        raise InputError(_NO_HISTORY, file=content[0])
    return _on_cores(content, options.cores)


def _on_cores(history: History, cores: int | None) -> History:
    """With the cores on the pools known to be one machine's or, failing those, on each pool."""
    pools = dict(history.pools)
    sharing = [name for name in pools if pools[name].on_one_machine] or pools.keys() - {OPEN}
    for name in sharing if cores else ():
        pools[name] = replace(pools[name], on_one_machine=True, cores=cores)
    return replace(history, pools=pools)


@collected_rarely()
def _read(source: Source, options: ReadOptions) -> History | tuple[Path, _Keys]:
    if hasattr(type(source), "columns") and hasattr(type(source), "dtypes"):  # a frame
        return read_table(sheets.frame_sheet(source, options.columns), _UNNAMED, options.date_order)
    source = [source] if isinstance(source, str | os.PathLike | Trace) else source
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        hint = "; from_dict makes a model of keys" if isinstance(source, Mapping) else ""
        raise InputError(f"expected paths, traces, rows or a frame, not {quoted(source)}{hint}")
    if not (first := list(islice(items := iter(source), 1))):
        raise InputError("there are no recorded runs")
    if not isinstance(first[0], str | os.PathLike | Trace):
        return _read_objects({None: chain(first, items)}, _UNNAMED, options)
    given = [*first, *items]
    if odd := [each for each in given if not isinstance(each, str | os.PathLike | Trace)]:
        raise InputError(f"expected only paths and traces, not {quoted(odd[0])}")
    traces = [each for each in given if isinstance(each, Trace)]
    paths = [Path(each) for each in given if not isinstance(each, Trace)]
    files = list({os.path.realpath(f): f for p in paths for f in _files_in(p, options)}.values())
    name = paths[0].resolve().stem if len(paths) == 1 else _UNNAMED
    with naming(paths[0] if len(paths) == 1 else None):
        if not (traces or any(map(_holds_traces, files))):
            return _read_files(files, paths, name, options)
        for file in files:  # Beside traces, all JSON Lines should be traces.
            if file.suffix.lower() not in _JSON[1:] and not _holds_traces(file):
                is_history = isinstance(_read_files([file], [file], name, options), History)
                cause = "traces cannot be mixed with another engine's runs, whose overheads differ"
                raise InputError(cause if is_history else _NO_HISTORY, file=file)
        return history_of_traces([*as_recordings(traces), *read_recordings(files)], name)


def _files_in(path: Path, options: ReadOptions) -> list[Path]:
    """The file itself. Of a folder, an engine's own record, or else all that may be histories."""
    if not os.path.isdir(path):
        return [path]
    known = _JSON if options.workflow else (*_JSON, ".csv", ".tsv", ".swf")
    records = [file for file in (path / ".ninja_log", path / "run_results.json") if file.is_file()]
    files = (file for file in path.glob("[!.]*") if file.suffix.lower() in known and file.is_file())
    if found := records[:1] or sorted(files):
        return found
    cause = "this folder has no .ninja_log, run_results.json, task table, traces or GitHub jobs"
    raise InputError(f"cannot be read: {cause}", file=path)


def _holds_traces(path: Path) -> bool:
    with suppress(OSError):
        if path.suffix.lower() != ".toml" and path.is_file():  # A pipe can be read only once.
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES) + file.readline(_LONGEST_FIRST_LINE)
            return all(key.search(head) for key in _TRACE_KEYS)
    return False


def _read_files(
    files: Sequence[Path], named: Sequence[Path], name: str, options: ReadOptions
) -> History | tuple[Path, _Keys]:
    """A file in a folder is passed over if it holds no jobs. One that was `named` is not."""
    histories, pages, passed_over = list[History](), dict[Path, Iterator[Any]](), list[str]()
    for file in files:
        with naming(file):
            content = _read_file(file, options)
        if isinstance(content, History):
            placed = re.compile(r"\b(?:line|row)s? [0-9]").search  # Say of which file.
            notes = (f"{file.name}: {x}" if files[1:] and placed(x) else x for x in content.notes)
            histories.append(replace(content, notes=tuple(notes)))
        elif isinstance(content, Iterator):
            pages[file] = content
        elif file not in named:
            passed_over.append(file.name)
        elif files[1:]:
            raise InputError(_NO_HISTORY, file=file)
        else:
            return file, content
    if pages:  # The jobs of one run may lie on several of an API's pages.
        histories.append(_read_objects(pages, name, options))
    if not histories:
        raise InputError(_NO_HISTORY)
    history = _each_run_once(histories, name) if histories[1:] else histories[0]
    return history.with_notes(note_on("Files that hold no jobs, and were passed over", passed_over))


def _each_run_once(histories: Sequence[History], name: str) -> History:
    """Exports may overlap. A run is listed again if it has the same id, date and work."""
    parts, seen, again = [], set[object](), list[str]()
    for history in histories:
        titles, starts = history.runs.title.tolist(), history.runs.start.tolist()
        work = np.bincount(history.jobs.run, history.jobs.duration).tolist()
        marks = list(zip(titles, starts, work, strict=True))
        if starts[0] >= FIRST_DATE_NS and all(titles) and len(set(titles)) == len(titles):
            again += (mark[0] for mark in marks if mark in seen)
            history = history.taken(np.flatnonzero([mark not in seen for mark in marks]))
            seen.update(marks)
        parts += [history] if len(history.runs) else []
    return joined(parts, name).with_notes(note_on("Runs in two files, which count once", again))


def _read_file(path: Path, options: ReadOptions) -> History | Iterator[Any] | _Keys:
    """A history, or the JSON objects of an API's page, or other keys."""
    suffix = path.suffix.lower()
    for suffixes, cause in _NOT_TEXT.items():
        if suffix in suffixes:
            raise InputError(cause)
    text = read_text(path, options.encoding)
    if re.match(r"\s*# ninja log v", text) or path.name.endswith(".ninja_log"):
        return read_ninja(text, path, options)
    if suffix in _JSON or (suffix != ".toml" and re.match(r"\s*(\[\s*)?\{", text)):
        content = _read_json(text, path, options)
        del text  # which may be large
        if isinstance(content, Iterator) and not (suffix == ".json" or options.workflow):
            return _read_objects({path: content}, path.stem, options)
        return content
    if suffix in (".csv", ".tsv", ".txt", ".swf"):
        sheet = (sheets.swf_sheet if suffix == ".swf" else sheets.csv_sheet)(text, options.columns)
        del text  # which may be large
        return read_table(sheet, path.stem, options.date_order)
    if suffix not in (".toml", ""):
        raise InputError("expected a name that ends in .toml, .json, .jsonl, .csv, .tsv or .swf")
    try:
        return parse_toml(text)
    except InputError as error:
        hint = "" if suffix else ". If it is a task table, end its name in .csv or .swf"
        raise InputError(error.cause + hint, error.place) from None


def _read_json(text: str, path: Path, options: ReadOptions) -> History | Iterator[Any] | _Keys:
    sheets.check_rows(text.count("\n{"))  # JSON Lines show their number at once.
    head = list(islice(items := json_items(text), 2))
    if len(head) != 1 or not re.match(r"\s*\{", text):
        return chain(head, items)
    whole: _Keys = head[0]
    if whole.keys() >= {"results", "elapsed_time"} or "dbt_schema_version" in text[:_HEAD_BYTES]:
        return read_dbt(whole, path, options.encoding)
    if whole.keys() & {"ops", "workloads", "ports", "recorded"}:
        return whole
    if "jobs" in whole or is_github(whole) or path.suffix.lower() in _JSON[1:]:
        return iter(head)
    if whole.keys() & {"workflow", "schemaVersion"}:
        return read_wfformat(whole, path.name)
    # Many an API wraps its list, as in {"builds": [...], "total": 9}.
    lists = [x for x in whole.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    return iter(lists[0]) if len(lists) == 1 else whole


def _read_objects(pages: Mapping[Any, Iterator[Any]], name: str, options: ReadOptions) -> History:
    """One history of JSON objects or mappings, by their file or None."""

    def every_item() -> Iterator[Any]:
        for file, items in pages.items():
            with naming(file):
                yield from pages_in(items) if options.workflow else items

    if options.workflow:
        return read_github(list(every_item()), options.workflow, options.encoding)
    head = list(islice(items := every_item(), 1))
    if head and is_github(head[0]) and not ("needs" in head[0] or options.columns):
        raise InputError(
            "GitHub's jobs do not say what each needs; name their workflow file, as in --workflow"
            " .github/workflows/ci.yml, or add --column deps= if none waits for another"
        )
    sheet = sheets.objects_sheet(chain(head, items), options.columns)
    return read_table(sheet, name, options.date_order)
