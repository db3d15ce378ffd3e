"""Runs whose traces, between them, have every key of the format. `format_1.jsonl` holds them."""

from dataclasses import fields, is_dataclass
from pathlib import Path

from issue_spec import trace
from issue_spec.limits import RateLimit, RetryPolicy
from issue_spec.machine import Port
from tests.spec.desk import Desk

SAMPLE = Path(__file__).with_name("format_1.jsonl")
KEYS = {key.name for part in filter(is_dataclass, vars(trace).values()) for key in fields(part)}


def every_key():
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
        104 fail ask, 105 done ask#0, 108 wake ask, 109 launch ask, 110 start broken, 111 hold llm 4,
        111 resize llm 1, 112 pause ask, 115 wake llm, 116 effect a, 117 finish a, 118 abort broken,
        119 broke a#0, 120 resume ingest, 121 fail each[0], 122 finish each[1], 123 grant send,
        124 effect send, 125 finish send, 126 done send#0
    """)
