"""Text that is made from a traced value, which has no digits yet."""

from typing import Any

from opyard._tracing.frontend import native
from opyard._tracing.frontend.context import Context
from opyard._tracing.frontend.values import Either, Refusal, is_traced


class _Placeholder(float):
    """It suits any format."""

    def __new__(cls) -> "_Placeholder":
        return super().__new__(cls, 0)

    def __repr__(self) -> str:
        return "<traced>"

    def __format__(self, _: str) -> str:
        return repr(self)


def readable(context: Context, value: Any) -> Any:
    """For formatting. Only a message for a person can do without the value."""
    if type(value) in (tuple, list):
        items = value if type(value) is tuple else context.outside.items(value)
        return type(value)(readable(context, each) for each in items)
    if type(value) is dict:
        return dict(zip(value, readable(context, context.outside.items(value)), strict=True))
    value = context.resolved(value)
    if type(value) is not Either and not is_traced(value := native.current(context, value)):
        return value
    if context.is_in_message:
        return _Placeholder()
    raise Refusal(
        "Text cannot be made from a value that depends on data, but inside print, raise or "
        "assert. Return the value, and format it outside."
    )
