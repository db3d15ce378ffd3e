"""The pages on the rules and on traces keep up with the code."""

from tests.shared_data import ROOT
from tests.spec.every_key import KEYS


def test_every_key_of_a_trace_is_explained():
    page = (ROOT / "docs/traces.md").read_text("utf-8")
    assert [key for key in KEYS if f"`{key}`" not in page] == []
