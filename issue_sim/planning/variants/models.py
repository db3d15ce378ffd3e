"""Variants as users give them, and the models that they make."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from issue_sim.errors import InputError, quoted
from issue_sim.model import Model, parse_settings, with_keys

UNCHANGED = "as it is"
MAX_VARIANTS = 50

_NAME = re.compile(r"""([^:="']+):(.*)""", re.DOTALL)
_SETTING = re.compile(r"""(?:"[^"]*"|'[^']*'|[^;])+""")

Variants = Mapping[str, Mapping[str, Any]]


def parse_variants(texts: Iterable[str]) -> Variants:
    """Each `[NAME:] KEY=VALUE[; KEY=VALUE]...`."""
    variants = {}
    for text in texts:
        named = _NAME.fullmatch(text)
        name, keys = (named[1].strip(), named[2]) if named else (text.strip(), text)
        if name in variants:
            raise InputError(f"two variants are named {quoted(name)}", "--variant")
        try:
            variants[name] = parse_settings(filter(str.strip, _SETTING.findall(keys)))
        except InputError as error:
            raise _in_variant(name, error) from None
    return variants


def models_of(model: Model, variants: Variants) -> dict[str, Model]:
    """The model as it is, and then each variant of it."""
    if not 1 <= len(variants) <= MAX_VARIANTS:
        raise InputError(
            f"give 1 to {MAX_VARIANTS} variants, as in --variant 'more: ports.linux.slots=40'"
        )
    models = {UNCHANGED: model}
    for name, keys in variants.items():
        try:
            if name == UNCHANGED or not keys:
                raise InputError("give it a name of its own, and a KEY=VALUE to change")
            models[name] = with_keys(model, keys)
        except InputError as error:
            raise _in_variant(name, error) from None
    return {name: replace(each, draws_by_op=True) for name, each in models.items()}


def _in_variant(name: str, error: InputError) -> InputError:
    key = (error.place or "").removeprefix("--set").strip()
    return InputError(f"{key}: {error.cause}" if key else error.cause, f"variant {quoted(name)}")
