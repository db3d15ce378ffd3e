"""How an op ends (S1): `Retired`, `Faulted` or `Squashed`."""

from dataclasses import dataclass, field
from typing import Generic, Literal, NoReturn, TypeAlias, TypeVar

from issue_runtime.errors import naming_op
from issue_spec import Timing

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, slots=True)
class Retired(Generic[T_co]):
    """The work returned `value`."""

    value: T_co
    label: str
    timing: Timing
    status: Literal["retired"] = field(default="retired", init=False, repr=False)

    def unwrap(self) -> T_co:
        """The value."""
        return self.value


@dataclass(frozen=True, slots=True)
class Faulted:
    """The op's last attempt failed with `error`."""

    error: BaseException
    label: str
    timing: Timing
    status: Literal["faulted"] = field(default="faulted", init=False, repr=False)
    _attempt: int = field(default=0, repr=False, compare=False, kw_only=True)  # 0 for a flush.

    def unwrap(self) -> NoReturn:
        """Raise the error, with a note that names the op."""
        raise naming_op(self.error, self.label, self._attempt) if self._attempt else self.error


@dataclass(frozen=True, slots=True)
class Squashed:
    """The op was never issued, because of `cause`."""

    cause: BaseException
    label: str
    timing: Timing
    status: Literal["squashed"] = field(default="squashed", init=False, repr=False)

    def unwrap(self) -> NoReturn:
        """Raise the cause."""
        raise self.cause


Settled: TypeAlias = Retired[T] | Faulted | Squashed
