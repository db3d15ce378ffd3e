"""The server's decisions, on a clock that the test sets."""

from itertools import count
from random import Random

import pytest

from issue_runtime.redis import server as protocol
from issue_runtime.redis.server import MILLION, Server, amounts_of, rates_of
from issue_spec.limits import RateLimit
from issue_spec.machine import meter

START = 1_800_000_000 * MILLION
LEASE = 10 * MILLION


def cost_of_issue(spend):
    return {"issues": MILLION, **amounts_of(spend)}


def without_none(**fields):
    return {name: value for name, value in fields.items() if value is not None}


class Desk:
    """Calls in the names of any processes. `now` is in microseconds from the start."""

    def __init__(self, url, name):
        self.server, self.name, self.serials = Server(url, 30), name, count(1)
        self.now, self.size, self.rates = 0, None, []

    def call(self, process, holds=0, asks=0, spend=None, low=False, since=None, **fields):
        serial = next(self.serials)
        request = {"id": str(serial), "slots": asks, "amounts": cost_of_issue(spend or {})}
        request |= without_none(low=low, size=self.size, since=since and START + since)
        self.last_call = {
            "process": self.name + process,
            "serial": serial,
            "lease": LEASE,
            "heard": 0,
            "slots_by_key": {},
            "waiting_keys": {},
            "changes": [],
            "slots": holds,
            "hold": 0,
            "held_until": 0,
            "charges": [],
            "rates": rates_of(self.rates, low),
            **without_none(request=request if asks else None),
            **fields,
        }
        return self.send(self.last_call)

    def send(self, call):
        return self.server.exchange([(self.name, {**call, "time": [0, START + self.now]})])[0]

    def answer(self, *arguments, **options):
        return self.call(*arguments, **options).answer

    def is_woken(self, process):
        return self.server.next_woken(self.name + process, 0.01) is not None


@pytest.fixture
def desk(server, name, monkeypatch):
    script = protocol.SCRIPT.replace("redis.call('TIME')", "call.time")
    script = script.replace("redis.pcall('INFO', 'server')", "'run_id:a uptime_in_seconds:99'")
    monkeypatch.setattr(protocol, "SCRIPT", script)
    return Desk(server.url, name)


@pytest.mark.parametrize("seed", range(4))
def test_l2_l10_l11_rates_decide_as_the_specs_meters_do(desk, seed):
    random, charges, waits = Random(seed), [], 0
    desk.rates = [
        RateLimit(random.randint(3, 9), 20_000, burst=[None, 2][seed % 2]),
        RateLimit(1, 32_000, "dollars", reserve=0.3, burst=[None, 1.5][seed // 2]),
        RateLimit(100, 900_000, "dollars"),
    ]
    meters = meter.meters_for(desk.rates)
    for serial in range(400):
        desk.now += random.choice([0, 0, 1, 2, 5])
        now_ns, low = desk.now * 1000, random.random() < 0.3
        spend = {"dollars": random.choice([0, 0.1, 0.1, 0.2, 0.7])}
        if random.random() < 0.05:
            left = random.choice([0, 1, 2])
            meters[0].lower(meter.scaled(left), serial, now_ns)
            desk.call("a", changes=[{"unit": "issues", "left": left * MILLION}])
            continue
        if charges and random.random() < 0.2:
            charge, sent = random.choice(charges[-12:])
            spend = {"dollars": random.choice([0, 0.3, 1.5, 30])}
            amounts = meter.amounts_of(spend)
            more = (amounts["dollars"] - charge.amounts["dollars"]) * MILLION // meter.ONE
            for each in meters:
                each.correct(charge, amounts, now_ns)
            charge.amounts = amounts
            changes = [{"unit": "unit dollars", "more": more}]
            desk.call("a", charges=[{**sent, "amounts": cost_of_issue(spend)}], changes=changes)
            continue
        amounts = meter.amounts_of(spend)
        due = -(-max(each.fits_at(amounts, -low, now_ns) for each in meters) // 1000)
        reply = desk.call("a", asks=1, spend=spend, low=low)
        assert (reply.answer, reply.due - START) == ("granted" if due == desk.now else "rate", due)
        if due == desk.now:
            charge = meter.Charge(serial, now_ns, amounts)
            charges.append((charge, {"id": desk.last_call["request"]["id"], "at": reply.now}))
            for each in meters:
                each.add(charge)
        else:
            waits += 1
            desk.now = random.choice([desk.now, due - 1, due])
        for each, total in zip(meters, reply.totals, strict=True):
            left = max(meter.unscaled(each.limit) - total / MILLION, 0)
            assert left == pytest.approx(each.headroom(now_ns))
    assert min(waits, len(charges)) > 30


def test_k7_a_bucket_takes_over_from_a_window_or_a_bucket(desk):
    desk.rates = [RateLimit(8, 10**9, "tokens")]
    assert desk.answer("a", asks=1, spend={"tokens": 8}) == "granted"
    desk.now, desk.rates = 100_000, [RateLimit(10, 10**9, "tokens", burst=8)]
    assert desk.call("a", asks=1, spend={"tokens": 2}).totals == [7 * MILLION]
    desk.now, desk.rates = 200_000, [RateLimit(1, 60 * 10**9, "tokens", burst=7)]
    assert desk.call("a", asks=1, spend={"tokens": 2}).due == START + desk.now + 60 * MILLION


def test_l11_headroom_lowers_each_rate_of_its_unit_and_raises_none(desk):
    desk.rates = [RateLimit(10, 10**9), RateLimit(3, 2 * 10**9), RateLimit(1, 10**9, burst=6)]
    desk.rates.append(RateLimit(10, 10**9, "tokens"))
    lowered = desk.call("a", changes=[{"unit": "issues", "left": 4 * MILLION}])
    assert lowered.totals == [6 * MILLION, 0, 2 * MILLION, 0]
    desk.now = MILLION
    assert desk.call("a").totals == [0, 0, MILLION, 0]


def test_k7_what_was_spent_counts_against_a_new_rate(desk):
    desk.rates = [RateLimit(5, 10**9)]
    assert desk.answer("a", asks=1, spend={"tokens": 8}) == "granted"
    desk.now, desk.rates = 1000, [RateLimit(10, 60 * 10**9, "tokens")]
    assert desk.call("a", asks=1, spend={"tokens": 3}).due == START + 60 * MILLION


def test_processes_take_turns_and_only_the_next_is_woken(desk):
    desk.size = 1
    assert desk.answer("a", asks=1) == "granted"
    assert [desk.answer("c", asks=1, since=1), desk.answer("b", asks=1, since=2)] == ["slots"] * 2
    desk.now = 3
    assert desk.answer("a", asks=1) == "slots"  # It gives its slot back, and asks again at once.
    assert [desk.is_woken(process) for process in "abc"] == [False, False, True]
    assert desk.answer("b", asks=1, since=2) == "slots"
    assert desk.answer("c", asks=1, since=1) == "granted"


def test_a_request_passes_another_only_if_it_leaves_room_for_it(desk):
    desk.size, desk.rates = 4, [RateLimit(10, 10**9, "tokens")]
    desk.call("a", holds=2)
    assert desk.answer("wide", asks=3, spend={"tokens": 8}) == "slots"
    desk.now = 1
    assert desk.answer("b", asks=1) == "slots"
    desk.call("a")
    assert desk.answer("b", asks=1, spend={"tokens": 3}) == "rate"
    assert desk.answer("b", asks=1, spend={"tokens": 2}) == "granted"


def test_k6_a_backfill_that_waits_for_its_share_holds_up_no_live_call(desk):
    desk.rates = [RateLimit(2, 10**9, reserve=0.5)]
    assert [desk.answer("a", asks=1, low=True) for _ in range(2)] == ["granted", "rate"]
    desk.now = 1
    assert desk.answer("b", asks=1) == "granted"


def test_l4_a_hold_never_shortens_an_earlier_one(desk):
    desk.call("a", hold=500)
    desk.call("b", hold=100)
    assert desk.call("c", asks=1)[:3] == ("hold", START, START + 500)
    desk.now = 500
    assert desk.answer("c", asks=1) == "granted"


def test_slots_return_when_the_lease_expires_and_no_sooner(desk):
    desk.size = 1
    desk.call("dead", holds=1)
    for desk.now in (LEASE // 3, 2 * LEASE // 3, LEASE - 1):
        assert desk.answer("b", asks=1) == "slots"
    desk.now = LEASE
    assert desk.answer("b", asks=1) == "granted"


def test_a_server_that_heard_nobody_lets_holders_speak_first(desk):
    desk.size = 1
    desk.call("a", holds=1)
    desk.now = 9 * LEASE
    assert desk.answer("b", asks=1) == "slots"
    desk.now += LEASE  # A second silence earns no more time.
    assert desk.answer("b", asks=1) == "granted"


def test_a_call_that_is_repeated_counts_once_and_a_late_one_not_at_all(desk):
    desk.size, desk.rates = 1, [RateLimit(1, 10**9), RateLimit(1, 10**9, burst=1)]
    desk.call("a")
    late = desk.last_call
    assert desk.answer("a", asks=1) == desk.send(desk.last_call).answer == "granted"
    assert "overtaken" in str(desk.send(late))
    assert desk.answer("b", asks=1) == "slots"


def test_nothing_is_kept_of_charges_past_their_span_and_all_keys_expire(desk, server, name):
    desk.rates = [RateLimit(1000, 10_000)]
    for desk.now in range(200):
        desk.call("a", asks=1, spend={"tokens": 1})
    state, dates, amounts = (f"issue:{{{name}}}:{part}" for part in ("state", "dates", "amounts"))
    assert (server.client.zcard(dates), server.client.hlen(amounts)) == (10, 10)
    assert all(server.client.ttl(key) > 0 for key in (state, dates, amounts))


def test_amounts_are_rounded_up_to_millionths():
    assert list(amounts_of({"a": 0.1, "b": 1e-9}).values()) == [100_000, 1]
