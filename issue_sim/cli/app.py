"""The commands by name, and the one place where errors become messages and exit codes.

A command's module imports what is slow to load inside its function, so that `--help` is quick.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from errno import ENOSPC
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from issue_sim.cli import BAD_INPUT, INTERRUPTED, check, commands
from issue_sim.cli.outputs import complain, warn
from issue_sim.errors import InputError
from issue_spec.errors import TraceError

COMMANDS: list[Callable[..., None]] = [
    *(commands.run, commands.sweep, commands.plan),
    *(commands.compare, commands.headroom, commands.tradeoff),
    *(commands.fit, commands.backtest, commands.rehearse, commands.report),
    *(check.check, check.conform),
]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        from issue_spec.machine import scheduler

        how = "pure Python" if scheduler.__file__.endswith(".py") else "compiled with mypyc"
        print(f"issue-scheduler {version('issue-scheduler')}, {how}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", callback=_show_version, is_eager=True, help="Say which version, and if compiled."
)


@app.callback()
def issue_sim(version: Annotated[bool, _VERSION] = False) -> None:
    """Simulate graphs of work on shared ports, and find out how many slots they need.

    Exit 0 is success, 1 a missed target, a refused verdict or a broken law, 2 bad input.
    """


def _for_typer(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command for Typer: errors become messages, and a group of options becomes flags.

    Options that go together are a dataclass, which a command takes as one parameter.
    """

    @wraps(command)
    def guarded(**options: object) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("default", UserWarning)
                warnings.showwarning = lambda message, *_, **__: warn(str(message))
                _call(command, options)
        except (InputError, TraceError) as error:
            complain(str(error))
            raise typer.Exit(BAD_INPUT) from None
        except BrokenPipeError:
            raise  # The reader has gone, as after `| head`. Typer ends quietly.
        except OSError as error:
            # A failed write names its file, unless it was a print.
            file = error.filename or ("standard output" if error.errno == ENOSPC else None)
            complain(f"{file}: {error.strerror}" if file else str(error))
            raise typer.Exit(BAD_INPUT) from None
        except KeyboardInterrupt:
            warn("interrupted")
            raise typer.Exit(INTERRUPTED) from None

    parameters = list(_options_of(command))
    vars(guarded)["__signature__"] = Signature(parameters)
    guarded.__annotations__ = {each.name: each.annotation for each in parameters}
    return guarded


def _options_of(function: Any) -> Iterator[Parameter]:
    for each in signature(function).parameters.values():
        if is_dataclass(each.annotation):
            yield from _options_of(each.annotation)
        else:
            yield each.replace(kind=Parameter.KEYWORD_ONLY)


def _call(function: Any, given: Mapping[str, object]) -> Any:
    arguments = {
        name: _call(each.annotation, given) if is_dataclass(each.annotation) else given[name]
        for name, each in signature(function).parameters.items()
    }
    return function(**arguments)


for _command in COMMANDS:
    app.command()(_for_typer(_command))
