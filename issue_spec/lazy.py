"""Public names whose modules are imported on first use, so that start-up pays for none of them."""

import ast
import inspect
import sys
from collections.abc import Callable
from importlib import import_module


def on_first_use(
    package: str, homes: object = None
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, for the names that it imports `if TYPE_CHECKING`.

    Set them in the `else` of that, or a type checker would accept any misspelt name.
    """
    namespace = vars(sys.modules[package])

    def find(name: str) -> object:
        if name not in namespace["__all__"]:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        [home] = [
            str(node.module)
            for node in ast.walk(ast.parse(inspect.getsource(sys.modules[package])))
            if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]
        ]
        if home == package:  # The name is that of a submodule.
            return import_module(f"{package}.{name}")
        namespace[name] = getattr(import_module(home), name)
        return namespace[name]

    return find, lambda: sorted({*namespace, *namespace["__all__"]})
