"""Public names whose modules are imported on first use, so that start-up pays for none of them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module


def on_first_use(
    package: str, homes: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. `homes` lists the names of each submodule.

    Set them only when not `TYPE_CHECKING`, or a checker would accept any misspelt name.
    """
    namespace = vars(sys.modules[package])

    def find(name: str) -> object:
        for home, names in homes.items():
            if name in names:
                module = import_module(f"{package}.{home}")
                namespace[name] = module if name == home else getattr(module, name)
                return namespace[name]
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find, lambda: sorted({*namespace, *namespace["__all__"]})
