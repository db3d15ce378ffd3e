"""A report as one HTML file, with its text, its data and the plotting library."""

import re
from functools import partial
from importlib.resources import files
from os import PathLike

from issue_sim.formatting import printable, shortened
from issue_sim.reporting.charts import LONGEST_LABEL, dark_rules
from issue_sim.reporting.outline import outline
from issue_sim.results import Analysis, Plan, Study, Sweep
from issue_spec.atomic_write import atomic_write

_CODE = re.compile(r"(?<![\w`])`([^`]+)`(?![\w`])|(?<![\w-])(--[a-z][a-z-]*)")


def write_page(path: str | PathLike[str], result: Analysis | Sweep | Plan | Study) -> None:
    """Write a result as a page that needs no network. This takes the extra `report`.

    A file that is already there is replaced whole or not at all.
    """
    report = outline(result)
    try:
        from jinja2 import Environment, StrictUndefined
        from plotly.offline import get_plotlyjs
    except ModuleNotFoundError as error:
        message = f"a page needs {error.name}: in the project's folder, run pip install '.[report]'"
        raise ModuleNotFoundError(message, name=error.name) from None

    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Text marked safe is a subclass of str, and is left alone.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["shortened"] = partial(shortened, longest=LONGEST_LABEL)
    environment.filters["split_code"] = _split_code
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    pieces = environment.from_string(_template("page.html")).generate(
        report=report,
        css=_template("page.css"),
        dark="\n".join(dark_rules()),
        script=_template("page.js"),
        plotly=get_plotlyjs(),
    )
    with atomic_write(path) as file:
        file.writelines(pieces)


def _template(name: str) -> str:
    return files("issue_sim.reporting").joinpath("template", name).read_text(encoding="utf-8")


def _split_code(sentence: str) -> list[str]:
    """Prose and code by turns. Code is a flag, or what stands in backticks."""
    return [part for part in _CODE.split(sentence) if part is not None]
