"""Text that is made from a traced value, which has no digits yet."""

from collections.abc import Callable
from typing import Any, NoReturn

from opyard._tracing.frontend.calls import native
from opyard._tracing.frontend.context import Context
from opyard._tracing.frontend.state.values import Either, Refusal, is_traced


class _Placeholder(float):
    """It suits any format."""

    def __new__(cls) -> "_Placeholder":
        return super().__new__(cls, 0)

    def __repr__(self) -> str:
        return "<traced>"

    def __format__(self, _: str) -> str:
        return repr(self)

    def __index__(self) -> int:
        return 0


class Message:
    """Text with a placeholder in it. Only `print`, a log or an exception can take it."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __add__(self, other: Any) -> "Message":
        return Message(self.text + getattr(other, "text", other))

    def __radd__(self, other: str) -> "Message":
        return Message(other + self.text)

    def _refuse(self, *_: Any) -> NoReturn:
        raise unprintable()

    __eq__ = __hash__ = __str__ = __len__ = __getitem__ = __lt__ = __gt__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise unprintable() if hasattr(str, name) else AttributeError(name)


def unprintable() -> Refusal:
    return Refusal(
        "Text that is made from a value that depends on data can only be printed, logged or "
        "raised. Return the value, and format it outside."
    )


def readable(context: Context, value: Any, hidden: list[Any] | None = None) -> Any:
    """For formatting, with a placeholder for each traced value, which is added to `hidden`."""
    hidden = [] if hidden is None else hidden
    value = context.resolved(value)
    if id(value) in context.outside.with_runs:
        hidden.append(value)
        return _Placeholder()
    if type(value) in (tuple, list, dict):
        items = value if type(value) is tuple else context.outside.items(value)
        items = [readable(context, each, hidden) for each in items]
        return dict(zip(value, items, strict=True)) if type(value) is dict else type(value)(items)
    if type(value) not in (Either, Message) and not is_traced(
        now := native.current(context, value)
    ):
        return now
    hidden.append(value)
    return value.text if type(value) is Message else _Placeholder()


def text_of(context: Context, make: Callable[..., str], *values: Any) -> Any:
    hidden: list[Any] = []
    text = make(*readable(context, values, hidden))
    return Message(text) if hidden else text
