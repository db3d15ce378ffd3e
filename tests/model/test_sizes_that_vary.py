"""Schedules and autoscaling, against cases worked by hand and against `resize` on the runtime."""

import asyncio
from random import Random

import pytest

import issue_runtime as issue
import issue_sim
from issue_sim.backends.simulator import play_runs
from issue_sim.model import from_dict

S = 10**9


def played(port, at, **op):
    """When each run ended, and from when on how many slots existed, in seconds."""
    keys = {"ports": {"p": port}, "ops": {"a": {"port": "p", **op}}, "arrivals": {"at": at}}
    runs, sizes = play_runs(from_dict(keys).script())
    ends = [(trace.started_ns + trace.wall_ns) / S for _, trace in runs]
    return ends, [(time / S, slots) for time, slots in sizes.get("p", ())]


def autoscale(least, most, startup, idle):
    return {"autoscale": {"min": least, "max": most, "startup": startup, "idle": idle}}


def test_a_slot_is_paid_for_from_its_order_until_it_has_idled():
    ends, sizes = played(autoscale(0, 4, 30, 100), [10], duration=60)
    assert (ends, sizes) == ([100], [(0, 0), (10, 1), (200, 0)])


def test_a_burst_grows_the_port_to_its_most_and_it_shrinks_to_its_least():
    # One runs from 0, two from 5, and then one each from 10 and 15. Slots fall idle at 15 and 20.
    ends, sizes = played(autoscale(1, 3, 5, 20), [0] * 5, duration=10)
    assert ends == [10, 15, 15, 20, 25]
    assert sizes == [(0, 1), (0, 3), (35, 2), (40, 1)]


def test_a_warm_slot_is_used_again_even_at_its_last_moment():
    ends, sizes = played(autoscale(0, 2, 5, 10), [0, 16, 28], duration=1)
    assert (ends, sizes) == ([6, 17, 34], [(0, 0), (0, 1), (27, 0), (28, 1), (44, 0)])


def test_a_wide_claim_gets_all_its_slots_and_keeps_those_that_are_there():
    # The slot is free from 0, but it is wanted, so it does not idle out while three more start.
    ends, sizes = played(autoscale(1, 8, 30, 1), [0], duration=5, slots=4)
    assert (ends, sizes) == ([35], [(0, 1), (0, 4), (36, 1)])


def test_work_waits_through_a_step_of_no_slots_and_running_work_goes_on():
    ends, _ = played({"slots": [1, 0, 2], "period": 30}, [5, 5, 10, 1_000_000], duration=8)
    assert ends == [13, 28, 28, 1_000_018]


@pytest.mark.parametrize("port", [autoscale(0, 1, 5, 0), {"slots": [0, 1], "period": 10}])
def test_a_size_that_is_set_takes_the_place_of_one_that_varies(port):
    model = from_dict({"ports": {"p": port}, "ops": {"a": {"port": "p", "duration": 1}}})
    models = (model, model.with_slots({"p": 1}), model.with_keys({"ports.p.slots": 1}))
    assert [issue_sim.simulate(each)[0].wall_ns / S for each in models] == [6, 1, 1]


def test_a_schedule_of_far_too_many_steps_is_refused(monkeypatch):
    monkeypatch.setattr("issue_sim.backends.work.MAX_STEPS_PLAYED", 100)
    assert played({"slots": [1, 2], "period": 20}, [*range(0, 2_000, 10)], duration=1)
    with pytest.raises(issue_sim.InputError, match="make the steps longer"):
        played({"slots": [1, 2], "period": "1ms"}, [0], duration="1d")


@pytest.mark.parametrize("seed", range(5))
def test_a_schedule_does_what_resize_does_on_the_runtime(seed):
    random = Random(seed)
    sizes = [random.randint(1, 4) for _ in range(4)]
    at = sorted(random.uniform(0, 100) for _ in range(30))

    async def main():
        port, loop = issue.Port(sizes[0]), asyncio.get_running_loop()
        for step in range(1, 60):
            loop.call_at(step * 10, port.resize, sizes[step % 4])

        async def run(arrival):
            await asyncio.sleep(arrival)
            ops = {name: issue.op(lambda ctx: asyncio.sleep(3.7), port=port) for name in "ab"}
            await issue.retire(ops)
            return loop.time()

        return await asyncio.gather(*map(run, at))

    ends, _ = played({"slots": sizes, "period": 40}, at, duration=3.7, count=2)
    assert ends == pytest.approx(issue.testing.run(main), abs=1e-6)
    assert max(end - start for start, end in zip(at, ends, strict=True)) > 2 * 3.7
