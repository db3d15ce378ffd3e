"""L5 for work in threads, in processes and on executors."""

import asyncio
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import anyio
import pytest

import issue_runtime as issue
from issue_runtime import OPEN, in_process, in_thread, on_executor
from tests.runtime import blocking_work as work
from tests.runtime.harness import printed_by
from tests.runtime.props import given, load


async def settle(function, *values, **options):
    port = issue.Port(1)
    op = issue.op(function, *map(given, values), port=port, **options)
    outcome = await issue.retire({"op": op, "next": issue.op(lambda ctx: 1, port=port)})
    assert (outcome["next"].status, load(port)) == ("retired", (0, 0))
    return outcome["op"]


async def until(condition):
    while not condition():
        await anyio.sleep(0.002)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_only_the_port_bounds_threads(backend):
    everyone = threading.Barrier(100, timeout=60)
    graph = {str(n): issue.op(in_thread(everyone.wait), port=OPEN) for n in range(100)}
    assert anyio.run(issue.retire, graph, backend=backend).status == "succeeded"


async def test_a_thread_gets_values_variables_and_the_functions_name():
    variable = ContextVar("variable")
    variable.set("caller's")

    def read(value, *, ctx):
        return value, ctx, variable.get(), threading.current_thread() is threading.main_thread()

    op = issue.op(in_thread(read), given(1), deps={"ctx": given(2)}, port=OPEN)
    outcome = await issue.retire({"last": issue.op(lambda ctx, value: value, op, port=OPEN)})
    assert outcome["last"].value == (1, 2, "caller's", False)
    assert "read" in outcome.trace.ops


async def test_a_thread_is_reused_without_the_last_calls_variables(monkeypatch):
    monkeypatch.setattr("issue_runtime.blocking.calls.LONGEST_IDLE", 1)
    variable = ContextVar("variable", default="unset")

    def mark():
        return threading.current_thread(), variable.set("set").old_value

    assert (await settle(in_thread(mark))).value == (await settle(in_thread(mark))).value


async def test_a_thread_may_use_its_context():
    class Participant:
        prepare = commit = compensate = staticmethod(lambda *_: None)

    def act(ctx):
        ctx.request(Participant(), None)
        ctx.spent(tokens=7)
        ctx.pause("look")

    paused = await issue.retire({"a": issue.op(in_thread(act, context=True), port=OPEN)})
    trace = (await issue.resume(paused.suspension)).trace
    assert trace.committed == ("a#0",)
    assert trace.ops["a"].attempts[0].corrections[0].spend == {"tokens": 7}


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_thread_may_run_a_loop_of_its_own(backend):
    def inner():
        return anyio.run(settle, in_thread(int)).value

    assert anyio.run(settle, in_thread(inner), backend=backend).unwrap() == 0


def test_a_thread_that_inherits_a_loops_context_has_no_loop():
    pytest.importorskip("trio")
    graph = {"one": given(1)}
    assert anyio.run(asyncio.to_thread, issue.maybe.retire, graph)["one"].value == 1


async def test_a_function_that_only_makes_a_coroutine_does_not_pass_for_done():
    assert "give it to op as it is" in str((await settle(in_thread(lambda: until(bool)))).error)


async def test_a_falsy_error_is_an_error():
    class Problems(Exception):
        def __len__(self):
            return 0

    def fail():
        raise Problems

    assert isinstance((await settle(in_thread(fail))).error, Problems)


async def test_errors_that_would_hang_or_end_the_loop_only_fault_the_op():
    assert isinstance((await settle(in_thread(next), iter(()))).error.__cause__, StopIteration)
    assert isinstance((await settle(in_thread(work.leave))).error, issue.WorkerDied)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("wrap", [in_thread, in_process])
def test_a_timed_out_op_keeps_its_slot_until_the_work_has_ended(wrap, backend, tmp_path):
    port, gate = issue.Port(1), tmp_path / "gate"

    async def open_gate(ctx):
        await until((tmp_path / "gate.began").exists)
        await anyio.sleep(0.03)
        active, _ = load(port)
        gate.touch()
        return active

    slow = issue.op(wrap(work.wait_for_file), given(gate), port=port, timeout=0.01)
    graph = {"slow": slow, "held": issue.op(open_gate, port=OPEN)}
    outcome = anyio.run(issue.retire, graph, backend=backend)
    assert (type(outcome["slow"].error), outcome["held"].value) == (TimeoutError, 1)


async def test_a_cancelled_run_waits_for_its_thread(tmp_path):
    gate = tmp_path / "gate"
    task = asyncio.create_task(settle(in_thread(work.wait_for_file), gate))
    await until((tmp_path / "gate.began").exists)
    for _ in range(20):
        assert task.cancel()
        await asyncio.sleep(0)
    gate.touch()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_process_is_reused_and_replaced_if_it_dies_idle():
    pid, *rest = (await settle(in_process(work.describe), [1], deps={"key": given(2)})).value
    assert (pid != os.getpid(), rest) == (True, [[1], 2])
    assert (await settle(in_process(os.getpid))).value == pid
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert (await settle(in_process(os.getpid))).value != pid


async def test_an_error_in_a_process_comes_with_its_traceback():
    error = (await settle(in_process(work.divide), 0)).error
    assert isinstance(error, ZeroDivisionError)
    assert "in divide" in str(error.__cause__)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda: 1, pickle.PicklingError, "define it at the top of a module"),
        (work.return_a_lock, pickle.PicklingError, "what return_a_lock returned cannot be pickled"),
        (work.leave, issue.WorkerDied, "SystemExit(3)"),
        (work.vanish, issue.WorkerDied, "ran vanish died with exit code 3"),
    ],
)
async def test_a_process_that_cannot_answer_faults_its_op_clearly(function, kind, message):
    error = (await settle(in_process(function))).error
    assert isinstance(error, kind)
    assert message in str(error)


@pytest.mark.parametrize(
    ("function", "kind", "name", "message"),
    [
        (work.raise_a_lock, ValueError, "ValueError", "<unlocked _thread.lock"),
        (work.raise_two_parts, work.TwoPartError, "TwoPartError", "1 2"),
        (work.raise_a_status, work.StatusError, "StatusError", "status 503"),
        (work.raise_a_local, KeyError, "Local", "'gone'"),
        (work.raise_a_group, ExceptionGroup, "ExceptionGroup", "both (2 sub-exceptions)"),
    ],
)
async def test_an_error_that_pickle_cannot_carry_keeps_its_type_message_and_traceback(
    function, kind, name, message
):
    error = (await settle(in_process(function))).error
    assert (isinstance(error, kind), type(error).__name__) == (True, name)
    assert str(error).startswith(message)
    assert f"in {function.__name__}" in str(error.__cause__)


async def test_such_an_error_is_retried_and_keeps_the_parts_that_can_travel():
    retry = issue.Retry(2, backoff=0.001, on=ConnectionError)
    settled = await settle(in_process(work.raise_a_status), True, retry=retry)
    assert (vars(settled.error), settled.timing.backoff > 0) == ({"status": 503}, True)
    group = (await settle(in_process(work.raise_a_group))).error
    assert list(map(str, group.subgroup(work.TwoPartError).exceptions)) == ["1 2"]


async def test_a_worker_killed_just_as_a_call_reaches_it_is_replaced():
    pid = (await settle(in_process(os.getpid))).value
    os.kill(pid, signal.SIGSTOP)  # It seems alive, and takes nothing.
    call = asyncio.create_task(settle(in_process(os.getpid)))
    await asyncio.sleep(0.05)
    os.kill(pid, signal.SIGKILL)
    assert (await call).unwrap() != pid


FORKS = """
import asyncio, os, warnings, issue_runtime as issue
warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads

def parent_of_worker():
    op = issue.op(issue.in_process(os.getppid), port=issue.OPEN)
    return asyncio.run(issue.retire({"op": op}))["op"].unwrap()

parent_of_worker()
read, write = os.pipe()
if not os.fork():
    os.close(write)
    os.read(read, 1)  # The parent exits first, which it must be able to.
    print(parent_of_worker() == os.getpid())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_workers_of_its_own_and_holds_up_none_of_its_parents():
    assert printed_by(FORKS) == "True\n"


async def test_a_killed_process_faults_its_own_op_only(tmp_path):
    gate = tmp_path / "gate"
    bystander = asyncio.create_task(settle(in_process(work.wait_for_file), gate))
    await until((tmp_path / "gate.began").exists)
    killed = await settle(in_process(work.die))
    gate.touch()
    assert "died of signal 9" in str(killed.error)
    assert (await bystander).value == "ended"


def test_a_program_with_idle_workers_exits_quietly(monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    program = (
        "import asyncio, os, issue_runtime as issue\n"
        "pid = issue.op(issue.in_process(os.getpid), port=issue.OPEN)\n"
        "print(asyncio.run(issue.retire({'pid': pid})).status)"
    )
    assert printed_by(program) == "succeeded\n"


def test_a_worker_prints_at_once_and_says_why_it_lacks_a_function(monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "")
    program = (
        "import asyncio, issue_runtime as issue\n"
        "def local(): ...\n"
        "for fn in (print, local):\n"
        "    [one] = asyncio.run(issue.all(['said'], issue.in_process(fn), port=issue.OPEN))\n"
        "print(one.error, flush=True)"
    )
    assert printed_by(program).startswith("said\nlocal or its arguments cannot be unpickled")


async def test_work_that_a_pool_has_not_begun_is_withdrawn_by_a_timeout(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work.wait_for_file, tmp_path / "gate")
        late = await settle(on_executor(pool, work.tally), tmp_path / "tally", timeout=0.001)
        (tmp_path / "gate").touch()
        assert (await settle(on_executor(pool, work.divide), 4)).value == 0.25
    assert isinstance(late.error, TimeoutError)
    assert not (tmp_path / "tally").exists()
    assert "after shutdown" in str((await settle(on_executor(pool, int))).error)


async def test_work_that_a_pool_drops_faults_with_the_cause(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work.wait_for_file, tmp_path / "gate")
        dropped = asyncio.create_task(settle(on_executor(pool, int)))
        await until((tmp_path / "gate.began").exists)
        await asyncio.sleep(0.02)
        pool.shutdown(wait=False, cancel_futures=True)
        (tmp_path / "gate").touch()
    error = (await dropped).error
    assert (type(error), "shut down" in str(error)) == (issue.WorkerDied, True)


def test_misuse_says_what_to_do():
    with pytest.raises(TypeError, match="give it to op as it is"):
        in_thread(settle)
    with pytest.raises(TypeError, match="give it to op as it is"):
        in_process(in_thread(int))
    with pytest.raises(TypeError, match="without calling it"):
        in_process(3)
    with pytest.raises(TypeError, match="get_executor"):
        on_executor(object(), print)
