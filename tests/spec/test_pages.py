"""The pages on the rules and on traces keep up with the code."""

import re

from tests.shared_data import ROOT
from tests.spec.every_key import KEYS


def test_every_key_of_a_trace_is_explained():
    page = (ROOT / "docs/traces.md").read_text("utf-8")
    assert [key for key in KEYS if f"`{key}`" not in page] == []


def test_every_rule_has_a_test_that_names_it_and_tests_name_no_other():
    """A name begins with its rules, as in `test_s2_s3_a_fault_squashes_its_dependents`."""
    page = (ROOT / "docs/spec.md").read_text("utf-8")
    rules = set(re.findall(r"^\*\*([A-Z]\d+)\*\*", page, re.MULTILINE))
    named = {
        rule.upper()
        for folder in ("spec", "runtime")
        for path in (ROOT / "tests" / folder).glob("test_*.py")
        for prefix in re.findall(r"def test_((?:[a-z]\d+_)+)", path.read_text("utf-8"))
        for rule in prefix.split("_")[:-1]
    }
    assert rules ^ named == {"J8"}  # It says only what is not promised.
