"""Options that go together are a dataclass, which a command takes as one parameter."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any


def with_groups_spelled_out(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer reads it, with each group's fields in the group's place."""

    @wraps(command)
    def spelled_out(**given: object) -> None:
        _call(command, given)

    parameters = list(_options_of(command))
    vars(spelled_out)["__signature__"] = Signature(parameters)
    spelled_out.__annotations__ = {each.name: each.annotation for each in parameters}
    return spelled_out


def _options_of(function: Callable[..., object]) -> Iterator[Parameter]:
    for each in signature(function).parameters.values():
        if _is_group(each):
            yield from _options_of(each.annotation)
        else:
            yield each.replace(kind=Parameter.KEYWORD_ONLY)


def _call(function: Callable[..., Any], given: Mapping[str, object]) -> Any:
    arguments = {
        name: _call(each.annotation, given) if _is_group(each) else given[name]
        for name, each in signature(function).parameters.items()
    }
    return function(**arguments)


def _is_group(parameter: Parameter) -> bool:
    return is_dataclass(parameter.annotation)
