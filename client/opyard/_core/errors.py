"""The errors that callers see, and their form on the wire (RFC 9457 problem details)."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, ClassVar, TypeVar

from numpy.exceptions import AxisError
from numpy.linalg import LinAlgError


class Error(Exception):
    """The root of every error that opyard raises."""

    code: ClassVar[str] = "error"
    kind: ClassVar[str | None] = None
    status: int = 500
    request_id: str | None = None
    """Names the request in the server's log. None, if the error arose in the client."""
    retry_after: float | None = None
    """Of a 429 or a 503 that came as a reply: the least seconds to wait, which may be 0."""

    def __init__(self, detail: str, *, status: int | None = None, **context: str) -> None:
        super().__init__(detail)
        self.detail = detail
        self.context = context
        if status is not None:
            self.status = status

    def __str__(self) -> str:
        return self.detail


class NotFound(Error):
    """No op, kernel, graph or route has that name."""

    code = "not_found"
    status = 404


class InvalidCall(Error):
    """The request is malformed, or the op does not accept its arguments."""

    code = "invalid_call"
    status = 422


class NoKernel(Error):
    """The call is valid, but nothing on the chosen device can run it."""

    code = "no_kernel"
    status = 422


class AlreadyExists(Error):
    """Something different is registered under that name."""

    code = "already_exists"
    status = 409


class Unauthorized(Error):
    """The token is missing or wrong, or the request came from a foreign Host or Origin."""

    code = "unauthorized"
    status = 401


class LimitExceeded(Error):
    """The request needs more than the server allows."""

    code = "limit_exceeded"
    status = 413


class Rejected(Error):
    """The registry refused a declaration."""

    code = "rejected"
    status = 422


class KernelFailed(Error):
    """A kernel could not be built, or failed for a reason that is not the caller's."""

    code = "kernel_failed"


class ArrayLost(Error):
    """A resident array was freed, outlived its lease, or went with a restarted server."""

    code = "array_lost"
    status = 404


class Timeout(Error):
    """The call did not finish within its timeout."""

    code = "timeout"
    status = 504


class Unavailable(Error):
    """The server cannot be reached, or cannot work now."""

    code = "unavailable"
    status = 503


class UnknownOp(NotFound, AttributeError, KeyError):
    """Also what `hasattr` and a mapping's users expect."""


class InvalidType(InvalidCall, TypeError):
    kind = "type"


class InvalidValue(InvalidCall, ValueError):
    kind = "value"


class InvalidIndex(InvalidCall, IndexError):
    kind = "index"


class InvalidAxis(InvalidCall, ValueError, IndexError):
    kind = "axis"


class InvalidMatrix(InvalidCall, LinAlgError):
    kind = "matrix"


class OutOfRange(InvalidCall, ValueError, OverflowError):
    kind = "overflow"


class DivisionByZero(InvalidCall, ZeroDivisionError):
    kind = "division"


class FailedAssertion(InvalidCall, AssertionError):
    kind = "assertion"


class Malformed(InvalidCall, ValueError):
    """Bytes that do not parse."""

    kind = "malformed"
    status = 400


_BY_CODE = {
    (error.code, error.kind): error
    for error in (*Error.__subclasses__(), *InvalidCall.__subclasses__())
}
BY_KIND = {x.kind: x for x in InvalidCall.__subclasses__() if x.kind and x is not Malformed}
"""The errors that a graph's data can cause."""
_AS_NUMPY_RAISES: dict[type[Exception], type[InvalidCall]] = {
    AxisError: InvalidAxis,
    IndexError: InvalidIndex,
    OverflowError: OutOfRange,
    TypeError: InvalidType,
    ValueError: InvalidValue,
}
NUMPY_ERRORS = tuple(_AS_NUMPY_RAISES)
CALLER_ERRORS: tuple[type[Exception], ...] = (Error, *NUMPY_ERRORS)


_E = TypeVar("_E", bound=Error)


def within(place: str, error: _E) -> _E:
    """Say where the error arose, in front of what it already says."""
    error.detail = f"{place}: {error.detail}"
    error.args = (error.detail,)
    return error


def from_numpy(error: Exception) -> Error:
    """The `InvalidCall` that an `except` clause written for NumPy's `error` still catches."""
    if isinstance(error, Error):
        return error
    ours = next(ours for theirs, ours in _AS_NUMPY_RAISES.items() if isinstance(error, theirs))
    return ours(str(error))


def to_problem(error: Error) -> dict[str, Any]:
    return {
        "type": "about:blank",
        "title": HTTPStatus(error.status).phrase,
        "status": error.status,
        # The detail may quote a caller's text, which need not be valid Unicode.
        "detail": error.detail.encode(errors="backslashreplace").decode(),
        "code": error.code,
        **({"kind": error.kind} if error.kind else {}),
        **error.context,
    }


def from_problem(problem: Mapping[str, Any]) -> Error:
    code = problem["code"]
    error = _BY_CODE.get((code, problem.get("kind"))) or _BY_CODE.get((code, None), Error)
    context = {key: problem[key] for key in ("node", "array", "graph", "op") if key in problem}
    found = error(problem["detail"], status=problem["status"], **context)
    found.request_id = problem.get("request_id")
    return found
