"""The graph in a ninja build file.

Ninja's own tools show neither pools nor the order of the steps, and some rewrite the log.
"""

import posixpath
import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from issue_sim.errors import MAX_FILE_BYTES, MAX_NESTING, InputError, naming, quoted, unknown
from issue_sim.model.files import read_text

PHONY = "phony"

_NAME = r"[A-Za-z0-9_.-]+"
_LINE = re.compile(r" *#.*\n?|((?:[^$\n]++|\$[\s\S]?)*+)\n?")
_CONTINUATION = re.compile(r"(\$\$)|\$\n *")
_BINDING = re.compile(rf" *({_NAME}) *= *(.*)")
_WORD = re.compile(r"\|[|@]?|:|(?:[^$ :|]++|\$.?)++")
_ESCAPE = re.compile(rf"\$(?:([$ :^])|\{{({_NAME})\}}|([A-Za-z0-9_-]+))?")
_MOST_CHARACTERS = 4 * MAX_FILE_BYTES  # of all files and all that their variables expand to
_FILE_CHARACTERS = 4_096  # what any file counts for, so that their number is limited too


@dataclass(eq=False, slots=True)
class Step:
    """A `build` statement. `number` is its place among them, with includes in their places."""

    number: int
    rule: str
    outputs: list[str]
    inputs: list[str]
    order_only: list[str]
    pool: str
    dyndep: str

    def __str__(self) -> str:
        return self.outputs[0]


class _Scope(NamedTuple):
    variables: ChainMap[str, str]
    rules: ChainMap[str, dict[str, str]]


class BuildFile:
    """`steps` by each of their outputs, and `pools` with their depths, where 0 is no limit."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self._encoding, self._characters = path, encoding, 0
        self.pools, self._found = {"console": 1}, list[Step]()
        self._read(path, scope := _Scope(ChainMap(), ChainMap({PHONY: {}, "dyndep": {}})))
        self.log_folder = path.parent / scope.variables.get("builddir", "")
        self.steps = {output: step for step in reversed(self._found) for output in step.outputs}
        # Fortran and C++ modules have their deps written during the build, in the same syntax.
        dyndeps = sorted({step.dyndep for step in self._found if step.dyndep})
        self.missing_dyndeps = [name for name in dyndeps if not (path.parent / name).is_file()]
        self._found = []
        for name in set(dyndeps).difference(self.missing_dyndeps):
            self._read(path.parent / name, scope)
        for more in self._found:
            if step := self.steps.get(more.outputs[0]):
                step.inputs += more.inputs
                self.steps.update(dict.fromkeys(more.outputs, step))

    def deps_of(self, step: Step) -> list[Step]:
        """The steps that make its inputs of any kind."""
        deps = map(self.steps.get, (*step.inputs, *step.order_only))
        # Old versions of CMake wrote phony targets that name themselves.
        return [dep for dep in deps if dep and not (dep is step and step.rule == PHONY)]

    def _read(self, path: Path, scope: _Scope, depth: int = 0) -> None:
        with naming(path):
            if depth > MAX_NESTING:
                raise InputError(f"it includes itself, or includes nest over {MAX_NESTING} deep")
            is_empty = depth and path.is_file() and not path.stat().st_size
            text = "" if is_empty else read_text(path, self._encoding)
            self._count(len(text) + _FILE_CHARACTERS)
            for line, statement, bindings in _statements(text):
                try:
                    self._apply(statement, bindings, scope, depth)
                except InputError as error:
                    raise error if error.file else InputError(error.cause, f"line {line}") from None

    def _apply(self, statement: str, bindings: dict[str, str], scope: _Scope, depth: int) -> None:
        keyword, _, rest = statement.partition(" ")
        if keyword == "build":
            self._found.append(self._step(rest, bindings, scope))
        elif keyword == "rule":
            scope.rules[rest.strip()] = bindings
        elif keyword == "pool":
            slots = self._expanded(bindings.get("depth", ""), scope.variables.get).strip()
            if not re.fullmatch("[0-9]{1,9}", slots):
                raise InputError("a pool needs a line such as 'depth = 4'")
            self.pools[rest.strip()] = int(slots)
        elif keyword in ("include", "subninja"):
            path = self.path.parent / self._expanded(rest.strip(), scope.variables.get)
            own = _Scope(scope.variables.new_child(), scope.rules.new_child())
            self._read(path, own if keyword == "subninja" else scope, depth + 1)
        elif binding := _BINDING.fullmatch(statement):
            scope.variables[binding[1]] = self._expanded(binding[2], scope.variables.get)
        elif keyword != "default":
            raise InputError(f"{quoted(statement)} is no statement of ninja's")

    def _step(self, text: str, bindings: dict[str, str], scope: _Scope) -> Step:
        def variable(name: str) -> str:
            return self._expanded(bindings.get(name, f"${{{name}}}"), scope.variables.get)

        def setting(name: str) -> str:
            """A step's own value goes before its rule's, and that before the file's."""
            of_rule = None if name in bindings else scope.rules[rule].get(name)
            return variable(name) if of_rule is None else self._expanded(of_rule, variable)

        words = _WORD.findall(text)
        colon = words.index(":") if ":" in words[:-1] else 0
        if not colon or words[0].startswith("|"):
            raise InputError("write 'build OUTPUTS: RULE INPUTS'")
        if (rule := words.pop(colon + 1)) not in scope.rules:
            raise InputError(unknown("rule", rule, scope.rules))
        if (pool := setting("pool")) and pool not in self.pools:
            raise InputError(unknown("pool", pool, self.pools))
        step = Step(len(self._found), rule, [], [], [], pool, setting("dyndep"))
        paths, lists = step.outputs, {":": step.inputs, "||": step.order_only, "|@": []}
        for word in words:  # A validation, after |@, is no dep.
            if word in lists:
                paths = lists[word]
            elif word != "|":
                paths.append(canonical(self._expanded(word, variable)))
        return step

    def _expanded(self, text: str, variable: Callable[[str], str | None]) -> str:
        def value(escape: re.Match[str]) -> str:
            if not escape.lastindex:
                raise InputError("a '$' that stands for itself is written '$$'")
            self._count(len(found := escape[1] or variable(escape[2] or escape[3]) or ""))
            return found

        return _ESCAPE.sub(value, text) if "$" in text else text

    def _count(self, characters: int) -> None:
        self._characters += characters
        if self._characters > _MOST_CHARACTERS:
            limit = _MOST_CHARACTERS >> 20
            raise InputError(f"with its includes and variables it passes the limit of {limit} MiB")


def canonical(path: str) -> str:
    """A path as the log has it. On Windows the build file may have either kind of slash."""
    return posixpath.normpath(path.replace("\\", "/"))


def _statements(text: str) -> Iterator[tuple[int, str, dict[str, str]]]:
    """Each line that is not indented: its number, its text and the bindings indented under it."""
    statement: tuple[int, str, dict[str, str]] | None = None
    number = 1
    for match in _LINE.finditer(text):
        line = _CONTINUATION.sub(r"\1", line) if "\n" in (line := match[1] or "") else line
        if line[:1].strip():
            if statement:
                yield statement
            statement = number, line, {}
        elif statement and (binding := _BINDING.fullmatch(line)):
            statement[2][binding[1]] = binding[2]
        elif line.strip():
            cause = "an indented line has spaces and then NAME = VALUE, under a statement"
            raise InputError(cause, f"line {number}")
        number += match[0].count("\n")
    if statement:
        yield statement
