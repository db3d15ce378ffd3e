"""Runs whose traces, between them, have every key of the format. The samples hold them."""

from dataclasses import fields, is_dataclass
from pathlib import Path

from issue_spec import trace
from issue_spec.limits import BatchPolicy, RateLimit, RetryPolicy, UndoPolicy
from issue_spec.machine import Port
from tests.spec.desk import Desk

SAMPLE = Path(__file__).with_name("format_1.jsonl")
SERVING_SAMPLE = SAMPLE.with_name("format_1_serving.jsonl")
PROVIDERS_SAMPLE = SAMPLE.with_name("format_1_providers.jsonl")
SAMPLES = SAMPLE, SERVING_SAMPLE, PROVIDERS_SAMPLE
PARTS = [part for part in filter(is_dataclass, vars(trace).values()) if part is not trace.Timing]
KEYS = {key.name for part in PARTS for key in fields(part)}


def first_keys():
    """Those of the first release."""
    llm = Port(2, "llm", [RateLimit(5, 60), RateLimit(900.5, 60, "tokens")])
    llm.id = "7-1"
    desk = Desk(llm=llm, lent=Port(None, "lent", adopted=True))
    retry = RetryPolicy(2, backoff_ns=3, factor=1.5, max_backoff_ns=9, jitter=0.25)
    desk.add(
        "ask@llm each(ask) send@lent(each)",
        "ingest",
        window=2,
        ask={"priority": 1, "slots": 2, "spend": {"tokens": 800}, "timeout_ns": 4, "retry": retry},
        each={"fan_out": "tolerant", "items": 2},
    )
    desk.add("a@llm wide@llm(a) b(wide) c@llm d(a)", "broken", on_fault="halt", wide={"slots": 2})
    return desk.play("""
        100 start ingest, 101 effect ask, 102 spent ask 50 tokens, 104 wake ask.timeout,
        104 fail ask, 105 done ask#0, 108 wake ask, 109 launch ask, 110 start broken,
        111 hold llm 4, 111 resize llm 1, 112 pause ask, 115 wake llm, 116 effect a, 117 finish a,
        118 abort broken, 119 broke a#0, 120 resume ingest, 121 fail each[0], 122 finish each[1],
        123 grant send, 124 effect send, 125 finish send, 126 done send#0
    """)


def serving_keys():
    """Those of serving, branches, batches and undo."""
    rates = [RateLimit(100, 60, "tokens", reserve=0.25)]
    llm = Port(2, "llm", rates, per_key=1, max_pending=8)
    desk = Desk(llm=llm, pool=Port(0, "pool", largest=4), api=Port(1, "api", shared=True))
    embed = {"batch": BatchPolicy("embed", 2, 5, serial=1)}
    desk.add(
        "x@llm y@llm spare@api ask@llm+pool(x spare) maybe(x y) tidy(ask)",
        "serve",
        key="acme",
        deadline_ns=50,
        x=embed,
        y=embed,
        ask={"max_wait_ns": 4, "fallback": True},
        maybe={"when": False, "after": 1},
        tidy={"always": True},
    )
    undo = UndoPolicy(parallel=True, retry=RetryPolicy(2, 1), timeout_ns=9)
    desk.add("net@pool vm(net)", "stack", on_fault="suspend", undo=undo, net={"undo": True})
    desk.add("unheard", "late")
    return desk.play("""
        100 start serve, 102 finish x, 102 finish y, 106 wake ask.wait_limit, 107 grant spare,
        108 nest stack spare, 109 resize pool 1, 110 rates llm 5/60, 111 returned net,
        111 finish net, 112 fail vm, 113 abandon stack, 114 broke net#0, 115 wake net#0,
        116 done net#0, 150 wake serve.deadline, 151 fail spare aborted, 152 finish tidy,
        160 start late, 161 finish unheard, 162 recall late
    """)


def provider_keys():
    """Those of buckets, headroom and caps on batches."""
    desk = Desk(llm=Port(1, "llm"))
    embed = {
        "batch": BatchPolicy("embed", 4, 5, max_spend=(("tokens", 8),)),
        "spend": {"tokens": 5},
    }
    return desk.add("y@llm x@llm", x=embed, y=embed).play("""
        99 rates llm 10/10/tokens:10, 100 start, 101 headroom llm 0 tokens, 102 finish y,
        105 wake x.batch, 106 wake llm, 107 finish x
    """)
