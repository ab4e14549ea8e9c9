"""`opyard bench`: every way to run one call, timed side by side."""

import json
import statistics
import time
from typing import Annotated, Any

import numpy as np
import typer

from opyard._cli.arguments import parse_arguments
from opyard._cli.options import AsJson, Device, OpName, Token, Url
from opyard._cli.text import print_table
from opyard._client.catalog import op_path
from opyard._client.client import Client, connect
from opyard._core.dtypes import kind_of
from opyard._core.errors import NoKernel
from opyard._core.schema import EXPANSION
from opyard._core.spec import Spec

_ROUNDS = 15
_SECONDS = 5.0  # after which no further round is begun


def bench(
    op: OpName,
    arguments: Annotated[
        list[str] | None, typer.Argument(help="Specs like 'float32[2,3]', .npy files, name=value.")
    ] = None,
    device: Device = None,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Time every kernel that matches a call, and the op's expansion, on the server's own clock."""
    with connect(url, token) as yard:
        args, kwargs = parse_arguments(yard.ops[op].schema, arguments or [])
        ways = _ways(yard, op, device, args, kwargs)
        resident = {}
        for place in {place for _, place in ways}:
            rng, there = np.random.default_rng(0), yard.using(device=place)
            resident[place] = _filled((args, kwargs), there, rng)
        times: dict[tuple[str, str], list[float]] = {way: [] for way in ways}
        deadline = time.monotonic() + _SECONDS
        # The first round compiles. The ways then alternate, so that a busy moment hits them alike.
        for number in range(_ROUNDS + 1):
            for (name, place), view in ways.items():
                with yard.profile() as steps:
                    view.ops[op](*resident[place][0], **resident[place][1])
                times[name, place].append(sum(step.seconds or 0 for step in steps))
            if number and time.monotonic() > deadline:
                break
    rows = sorted((statistics.median(each[1:]), *way) for way, each in times.items())
    if as_json:
        listed = [{"kernel": name, "device": place, "seconds": took} for took, name, place in rows]
        print(json.dumps({"op": op, "timings": listed}, indent=2))
        return
    best = max(rows[0][0], 1e-9)
    print_table(
        ("kernel", "device", "median ms", "× the best"),
        ((name, place, f"{took * 1e3:.3f}", f"{took / best:.2f}") for took, name, place in rows),
    )


def _ways(
    yard: Client, op: str, device: str | None, args: list[Any], kwargs: dict[str, Any]
) -> dict[tuple[str, str], Client]:
    """A view of the client for each kernel and device that takes the call."""
    served = yard._connection.query("/v1/server", timeout=None)["devices"]
    places = [device] if device else [each["name"] for each in served][:2]
    has_expander = yard._connection.query(op_path(op), timeout=None)["expander"]
    ways = {}
    for place in places:
        names = [each.name for each in yard.kernels(op, device=place)]
        for name in [*names, *[EXPANSION] * bool(has_expander)]:
            view = yard.using(device=place, kernel=name)
            if view.has_kernel(op, *args, **kwargs):
                ways[name, place] = view
    if not ways:
        yard.using(device=device).explain(op, *args, **kwargs)  # raises the reason
        raise NoKernel(f"Nothing on this server can run that call of {op}.")
    return ways


def _filled(value: Any, yard: Client, rng: np.random.Generator) -> Any:
    """Each Spec as random values, and each array, resident. Integers are 0 or 1."""
    if isinstance(value, Spec):
        is_whole = kind_of(value.dtype) in "biu"
        numbers = rng.integers(0, 2, value.shape) if is_whole else rng.standard_normal(value.shape)
        value = np.asarray(numbers).astype(value.dtype)
    if isinstance(value, np.ndarray):
        return yard.put(value)
    if isinstance(value, dict):
        return {key: _filled(each, yard, rng) for key, each in value.items()}
    return (
        [_filled(each, yard, rng) for each in value] if isinstance(value, list | tuple) else value
    )
