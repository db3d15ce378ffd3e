"""Trace files as they are really saved, cut short and mistaken for others."""

import json
import os
import stat
import sys
import tracemalloc
from dataclasses import replace

import pytest

from issue_spec import TornTraceWarning, TraceError, read_traces, trace_file, write_traces
from tests.spec.every_key import SAMPLE

TEXT = SAMPLE.read_text("utf-8")
FIRST, SECOND, THIRD = TEXT.splitlines()
TRACES = read_traces(SAMPLE)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.jsonl"


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_traces(path)


def refusal(path, content):
    with pytest.raises(TraceError) as raised:
        read(path, content)
    return str(raised.value).removeprefix(f"{path}: ")


def test_a_file_is_one_line_of_ascii_for_each_run(path):
    write_traces(str(path), iter(TRACES))
    assert path.read_bytes() == TEXT.encode()
    named = [replace(TRACES[0], name="naïve\n\u2028\ud800")]
    write_traces(path, named)
    assert path.read_bytes().isascii()
    assert read_traces(path) == named


def test_a_line_may_have_another_name_than_its_trace():
    assert json.loads(trace_file.trace_line(TRACES[0], "other")) == json.loads(FIRST) | {
        "name": "other"
    }


def test_the_way_it_was_saved_makes_no_difference(path):
    for content in [
        f"\ufeff{TEXT}",
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.rstrip(),
        f"\n  {FIRST}\t\n \n\n{SECOND}\n{THIRD}\n\n",
        f"\ufeff{FIRST}\r\n\ufeff{SECOND}\r\n\ufeff{THIRD}\r\n",
        f"{FIRST}\n\0\0\0{SECOND}\n{THIRD}\n\0\0\0",
        "\n".join(json.dumps(json.loads(line)) for line in TEXT.splitlines()),
    ]:
        assert read(path, content) == TRACES
    assert read(path, FIRST.replace("ingest", "naïve\u2028"))[0].name == "naïve\u2028"
    assert read(path, "") == []


def test_a_line_torn_anywhere_loses_only_its_run(path):
    start = FIRST.index('"limit":900.5')
    cuts = [*range(1, 100), *range(start, start + 50), *range(len(FIRST) - 30, len(FIRST))]
    with pytest.warns(TornTraceWarning) as caught:
        assert read(path, "".join(f"{FIRST[:cut]}\n" for cut in cuts) + SECOND) == TRACES[1:2]
    assert len(caught) == len(cuts)


@pytest.mark.parametrize(("rest", "kept"), [("", 1), (f"\n{THIRD}\n", 2)], ids=["last", "middle"])
def test_a_torn_line_is_named_in_a_warning(path, rest, kept):
    with pytest.warns(TornTraceWarning) as caught:
        assert read(path, f"{FIRST}\n{SECOND[:99]}{rest}") == TRACES[::2][:kept]
    [warning] = caught
    assert str(warning.message) == f"{path}: line 2 is cut short; that run is left out"


def test_other_faults_are_refused_with_the_line_and_the_cause(path):
    whole = "each line must hold one whole trace"
    for content, message in [
        ("task,start,end", f"line 1, column 1: this is no trace file; {whole}"),
        ("[", f"line 1, column 2: this is no trace file; {whole}"),
        ('{"format":1,,"a":2}', "line 1, column 13: Expecting property name"),
        (f"{FIRST}x", f"line 1, column {len(FIRST) + 1}: Extra data; {whole}"),
        (FIRST + SECOND, f"line 1, column {len(FIRST) + 1}: Extra data; {whole}"),
        (f"[{FIRST}]", "line 1: not a trace, which is an object"),
        (f"{FIRST}\n" + SECOND.replace('"slots":2', '"slots":-1'), "line 2: ports.llm.slots: exp"),
        (FIRST.replace('"wall_ns":', '"wall_ns":' + "9" * 30), "line 1: wall_ns: expected 1e+28"),
        ('{"format":' + "9" * 5000 + "}", "line 1: Exceeds the limit"),
    ]:
        assert refusal(path, content).startswith(message)
    assert refusal(path, "[" * 200_000) == "line 1: nested too deeply to be a trace"
    assert refusal(path, TEXT.encode("utf-16")) == "not UTF-8 text; save it as UTF-8"


def test_an_indented_trace_is_refused_and_not_taken_for_torn(path):
    with pytest.raises(TraceError, match=r"line \d+.*each line must hold one whole trace"):
        read(path, json.dumps(json.loads(FIRST), indent=2))


def test_a_line_past_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(trace_file, "LONGEST_LINE", len(THIRD) - 9)
    monkeypatch.setattr(trace_file, "PIECE", 100)
    assert read(path, f"{FIRST}\r\n{SECOND}") == TRACES[:2]
    assert refusal(path, TEXT) == "line 3: longer than 1 GiB"


def test_a_long_line_is_measured_without_being_kept(path, monkeypatch):
    monkeypatch.setattr(trace_file, "LONGEST_LINE", 4_000_000)
    monkeypatch.setattr(trace_file, "PIECE", 10_000)
    path.write_text("{" * 5_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(TraceError, match="line 1: longer than"):
            read_traces(path)
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()


def test_a_file_is_replaced_whole_or_not_at_all(path):
    def interrupted():
        yield TRACES[0]
        raise KeyboardInterrupt

    path.write_text(TEXT)
    with pytest.raises(KeyboardInterrupt):
        write_traces(path, interrupted())
    assert (path.read_text(), list(path.parent.iterdir())) == (TEXT, [path])


def test_an_error_in_writing_names_the_users_path(path):
    with pytest.raises(FileNotFoundError, match="No such file") as raised:
        write_traces(path / "runs.jsonl", TRACES)
    assert raised.value.filename == str(path / "runs.jsonl")


@pytest.mark.skipif(sys.platform == "win32", reason="needs links, modes and named pipes")
def test_a_link_a_mode_and_a_pipe_outlast_writing(path):
    link, pipe = path.with_name("link"), path.with_name("pipe")
    path.touch(0o600)
    link.symlink_to(path)
    write_traces(link, TRACES)
    assert (link.is_symlink(), path.read_text()) == (True, TEXT)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_traces(pipe, TRACES[:1])
        assert reader.read() == f"{FIRST}\n".encode()


def test_a_file_whose_keys_were_sorted_keeps_the_order_of_its_ops(path):
    [trace] = read(path, json.dumps(replace(TRACES[2], rules=2).to_dict(), sort_keys=True))
    assert list(trace.ops) == list(TRACES[2].ops) != sorted(trace.ops)


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/fd")
def test_a_long_line_is_read_from_a_pipe(monkeypatch):
    monkeypatch.setattr(trace_file, "PIECE", 100)
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as writer:
        writer.write(f"{FIRST}\n")
        writer.close()
        assert read_traces(f"/dev/fd/{reading}") == TRACES[:1]
