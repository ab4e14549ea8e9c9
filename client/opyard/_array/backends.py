"""What an `Array` asks of whatever stands behind it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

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


@runtime_checkable
class Tracer(Protocol):
    """What the backend of a client's function can do besides."""

    has_specs: bool
    """False in the body of an op, which is traced once for any shape and dtype."""

    def note_download(self, root: "Symbol") -> None:
        """The function reads a resident array into Python, which later calls will not do."""

    def is_range(self, value: Any) -> bool:
        """Whether it is known to count up from 0 in ones."""


@runtime_checkable
class Stored(Protocol):
    """The value of an array that has data, as opposed to one that is being traced."""

    id: str
    device: str
    sharding: Sharding | None

    def download(self) -> NDArray: ...
    def wait(self) -> None: ...
    def moved(self, device: str) -> Any: ...
    def resharded(self, sbp: str, placement: Sequence[int] | None) -> Any: ...
    def free(self) -> None: ...
