"""A server plugin with the faults that the fuzzers look for, to show that they would be seen."""

from opyard_service.ir.rules import Map
from opyard_service.plugin import Library, Spec, broadcast_axes

library = Library()


@library.op("planted.failure")
def failure(x: Spec | None = None) -> Spec:
    raise RuntimeError("This is planted.")


@library.op("planted.echo", axis_rule=broadcast_axes)
def echo(x: Spec, note: str = "") -> Spec:
    return x


@echo.loop
def with_its_note(call):
    return Map(f"{{0}} /* {call.attrs['note']} */")
