"""What an `Array` asks of whatever stands behind it."""

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from opyard._dtypes import NDArray
from opyard._sbp import Sharding
from opyard._spec import Spec

if TYPE_CHECKING:
    from opyard._array.symbol import Symbol


class Backend(Protocol):
    """What an `Array` talks to: a connection, a trace, or the server's program builder."""

    @property
    def namespace(self) -> Any:
        """The Array API namespace of its arrays."""

    def emit(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call an op, and give its output or a tuple of them."""

    def infer(self, value: Any) -> Spec: ...

    def assign(self, root: "Symbol", new: "Symbol") -> None:
        """Give an array that is no view the value of `new`."""


# These two are base classes, since a check against a protocol takes as long as a small call.
class Tracer(abc.ABC):
    """What the backend of a client's function can do besides."""

    has_specs: bool
    """False in the body of an op, which is traced once for any shape and dtype."""

    @abc.abstractmethod
    def note_download(self, root: "Symbol") -> None:
        """The function reads a resident array into Python, which later calls will not do."""

    @abc.abstractmethod
    def is_range(self, value: Any) -> bool:
        """Whether it is known to count up from 0 in ones."""


class Stored(abc.ABC):
    """The value of an array that has data, as opposed to one that is being traced."""

    id: str
    device: str
    sharding: Sharding | None

    @abc.abstractmethod
    def download(self) -> NDArray: ...
    @abc.abstractmethod
    def wait(self) -> None: ...
    @abc.abstractmethod
    def moved(self, device: str) -> Any: ...
    @abc.abstractmethod
    def resharded(self, sbp: str, placement: Sequence[int] | None) -> Any: ...
    @abc.abstractmethod
    def free(self) -> None: ...
    @abc.abstractmethod
    def note_view(self, view: "Symbol") -> None:
        """`view` has just been taken from this array."""
