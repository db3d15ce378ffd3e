"""Users' text, made safe to show."""

import re

LONGEST_LABEL = 120

# Control characters, halves of surrogate pairs, and marks that reorder the text around them.
_INVISIBLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Plotly reads tags and entities in every text, `%{...}` as a template and `$...$` as TeX.
_PLOTLY_ENTITIES = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", "%": "&#37;", "$": "&#36;"}
)
_CODE = re.compile(r"(?<![\w`])`([^`]+)`(?![\w`])|(?<![\w-])(--[a-z][a-z-]*)")


def split_code(sentence: str) -> list[str]:
    """Prose and code by turns. Code is a flag, or what stands in backticks."""
    return [part for part in _CODE.split(sentence) if part is not None]


def visible(text: str) -> str:
    """The text with characters that have no shape spelled out, as in `\\x1b`."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def shortened(label: str, longest: int = LONGEST_LABEL) -> str:
    """The label without its middle, if it is long. Its end often tells it from its siblings."""
    if len(label) <= longest:
        return label
    tail = longest // 2
    return f"{label[: longest - tail - 1]}…{label[-tail:]}"


def literal(label: str, longest: int = LONGEST_LABEL) -> str:
    """What to give Plotly so that it shows just this text."""
    return visible(shortened(label, longest)).translate(_PLOTLY_ENTITIES)
