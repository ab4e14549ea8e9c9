"""The methods of `Client` that write to the server's registry."""

import urllib.parse
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from opyard._client.calls import Caller
from opyard._client.catalog import OpFunction, Ops, is_routable, op_path
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.reports import Report, decode_report
from opyard._core.schema import Schema
from opyard._core.wire.literals import as_literal
from opyard._tracing.bodies import Body

Count: TypeAlias = int | str
"""A number, or an expression such as "4 * size"."""


class Publishing:
    _caller: Caller
    ops: Ops

    def register_op(
        self,
        name: str,
        body: Callable[..., Any] | None = None,
        *,
        signature: str | None = None,
        inputs: Sequence[str] | None = None,
        attrs: Mapping[str, Any] | None = None,
        doc: str = "",
        no_grad: bool = False,
        replace: bool = False,
    ) -> OpFunction:
        """Add an op named `namespace.name` to the server's catalog, for everyone, for good.

        `body` is a NumPy function, which is traced once and so cannot read shapes. Its parameters
        with defaults are attributes. `signature` is a NumPy gufunc signature. Each attribute takes
        the type of its default. `replace` adds a version if the name stands for something else.
        The op's kernels are verified against that, and a warning says why any is not carried over.
        With `no_grad`, gradients treat its results as constants.
        """
        if body is not None and not callable(body):
            raise InvalidType(f"A body is a function, not a {type(body).__name__}.")
        route = f"PUT {op_path(routable(name, 'an op'))}"
        traced = body and Body(self._caller, body, attrs or {})
        literals = {key: as_literal(value) for key, value in (attrs or {}).items()}
        given = {
            "signature": signature,
            "inputs": inputs,
            "doc": doc or None,
            "no_grad": no_grad or None,
            "replace": replace or None,
        }
        declaration: dict[str, Any] = dict(traced.declaration) if traced else {"attrs": literals}
        declaration |= {key: value for key, value in given.items() if value is not None}
        return self._registered(name, self._caller.request(route, declaration))

    def load_onnx(
        self,
        model: Any,
        name: str,
        *,
        replace: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> OpFunction:
        """Register an ONNX model, given as a path, bytes or a `ModelProto`, with its weights.

        A model that cannot run raises `Rejected`, with all the reasons. `progress` is told how
        many bytes of the weights have been sent, and how many there are, in place of the bar.
        """
        from opyard._client.models import send_model

        route = f"PUT /v1/models/{path_part(name, 'a model')}"
        reply = send_model(self._caller, route, model, replace=replace, progress=progress)
        return self._registered(name, reply["op"])

    def register_kernel(
        self,
        op: str,
        name: str,
        source: str,
        *,
        language: Literal["c", "cuda"] = "c",
        when: str = "True",
        priority: str | int = "measured",
        scratch: Count | None = None,
        grid: Count | Sequence[Count] | None = None,
        block: Count | Sequence[Count] | None = None,
        shared: Count | None = None,
        cases: Sequence[Sequence[Any]] = (),
        replace: bool = False,
        dry_run: bool = False,
    ) -> Report:
        """Compile, verify, time and publish a kernel. One that fails raises `Rejected`.

        Each case is `(args, expected)` or `(args, kwargs, expected)`. An op with no reference
        needs some for its first kernel. `grid`, `block` and `shared` are for CUDA.
        """
        if not isinstance(source, str):
            raise InvalidType(f"source is the kernel's text, not a {type(source).__name__}.")
        schema = self._caller.mirror.current(op)
        sizes = {"scratch": scratch, "grid": grid, "block": block, "shared": shared}
        upload = {
            **{key: as_literal(value) for key, value in sizes.items()},
            "source": source,
            "language": language,
            "when": when,
            "priority": priority,
            "cases": [_case(self._caller, schema, each) for each in cases],
            "replace": replace,
            "dry_run": dry_run,
        }
        reply = self._caller.request(f"PUT {_kernel_path(op, name)}", upload)
        return decode_report(reply)

    def rollback(self, op: str, *, kernel: str | None = None, to: int | None = None) -> None:
        """Make version `to` of an op or its kernel the current one: by default, the one before."""
        path = op_path(routable(op, "an op")) if kernel is None else _kernel_path(op, kernel)
        self._caller.request(f"POST {path}/rollback", {"to": to, "request_id": str(uuid.uuid4())})
        self._caller.mirror.forget(op)

    def disable_kernel(self, op: str, name: str) -> None:
        """Take a kernel out of dispatch, for everyone."""
        self._caller.request(f"POST {_kernel_path(op, name)}/disable", {})

    def enable_kernel(self, op: str, name: str) -> None:
        """Put back a kernel that was disabled, or that crashed."""
        self._caller.request(f"POST {_kernel_path(op, name)}/enable", {})

    def remove_kernel(self, op: str, name: str) -> None:
        """Remove every version of a kernel, or with "name@3" just that one."""
        self._caller.request(f"DELETE {_kernel_path(op, name)}", {})

    def remove_op(self, name: str) -> None:
        """Remove every version of an op, or with "name@3" just that one, with its kernels."""
        self._caller.request(f"DELETE {op_path(routable(name, 'an op'))}", {})
        self._caller.mirror.forget(name)

    def _registered(self, name: str, reply: Mapping[str, Any]) -> OpFunction:
        self._caller.mirror.learn(name, reply)
        for kernel in (each for each in reply.get("kernels", ()) if each["reason"]):
            warnings.warn(outcome_of(kernel, reply), stacklevel=3)
        return self.ops[name]


def outcome_of(kernel: Mapping[str, Any], op: Mapping[str, Any]) -> str:
    """For a kernel of the version that `op` has replaced."""
    name, key = kernel["name"], f"{op['name']}@{op['version']}"
    if kernel["reason"]:
        return f"The kernel {name} gets no calls of {key}. {kernel['reason']}"
    return f"The kernel {name} was verified against {key}, and is version {kernel['version']}."


def routable(name: str, what: str) -> str:
    if not is_routable(name):
        raise InvalidValue(f"{name!r} cannot name {what}. Use letters, digits and _.-")
    return name


def path_part(name: str, what: str) -> str:
    return urllib.parse.quote(routable(name, what), safe="")


def _kernel_path(op: str, name: str) -> str:
    return f"{op_path(routable(op, 'an op'))}/kernels/{path_part(name, 'a kernel')}"


def _case(caller: Caller, schema: Schema, case: Sequence[Any]) -> dict[str, Any]:
    if not isinstance(case, tuple | list) or len(case) not in (2, 3):
        raise InvalidType("A case is (args, expected), or (args, kwargs, expected).")
    args, *middle, expected = case
    kwargs = {**(middle[0] if middle else {}), **(args if isinstance(args, Mapping) else {})}
    args = () if isinstance(args, Mapping) else args if isinstance(args, tuple | list) else [args]
    args, kwargs = schema.convert(args, kwargs, lambda x, _: caller.encode(x), as_literal)
    is_several = isinstance(expected, tuple) or (
        len(schema.outputs) > 1 and isinstance(expected, list)
    )
    outputs = list(map(caller.encode, expected if is_several else [expected]))
    return {"args": args, "kwargs": kwargs, "expected": outputs}
