"""Calling anything: the user's functions are evaluated, and all others run natively."""

import contextlib
import functools
import inspect
import pickle
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opyard._array.symbol import Symbol
from opyard._core.errors import InvalidType
from opyard._tracing.frontend.calls import containers, libraries, native, objects
from opyard._tracing.frontend.calls.builtins import BUILTINS, vectorized
from opyard._tracing.frontend.calls.draws import call_random, is_random
from opyard._tracing.frontend.calls.exposure import Resumed, expose, wrapped_by
from opyard._tracing.frontend.calls.native import Inlined
from opyard._tracing.frontend.calls.texts import readable, text_of
from opyard._tracing.frontend.context import Context
from opyard._tracing.frontend.control.branches import decided
from opyard._tracing.frontend.control.merging import as_one_scalar
from opyard._tracing.frontend.state.places import Attribute, Place
from opyard._tracing.frontend.state.values import Refusal, holds_traced
from opyard._tracing.frontend.syntax.sources import definition_of, is_library, is_ours
from opyard._tracing.frontend.syntax.statements import Frame
from opyard._tracing.substitutes import substitute_for

_ASKING_FOR_A_TYPE = (isinstance, type, callable, id, issubclass)
_UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType)
_MUTABLE = (np.ndarray, Symbol, *libraries.CONTAINERS)
_NO_SOURCE = (
    "{} ran without the evaluator, so only its straight-line code can be traced. Its source is "
    "missing or has been edited, or it uses yield, match or class."
)


def call(context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = context.outside.adopted(context.resolved(function))
    kind = type(function)
    if kind is types.MethodType and not is_random(function):
        inner = function.__func__
        if context.is_users(inner) or isinstance(inner, Inlined):
            return call(context, inner, function.__self__, *args, **kwargs)
    if kind is functools.partial:
        named = dict(zip(function.keywords, context.outside.items(function.keywords), strict=True))
        return call(context, function.func, *function.args, *args, **named | kwargs)
    if isinstance(function, Inlined):
        return call(context, function._function, *args, **kwargs)
    if context.is_users(function):
        return _call_users(context, function, args, kwargs)
    if isinstance(function, type) and context.is_users_class(function) and _is_ordinary(function):
        return _instance(context, function, args, kwargs)
    if method := objects.special_method(context, function, "__call__"):
        return method(*args, **kwargs)

    def with_values(*values: Any) -> Any:
        named = dict(zip(kwargs, values[len(args) + 1 :], strict=True))
        if values[0] is not function:
            return call(context, values[0], *values[1 : len(args) + 1], **named)
        return _call_library(context, function, values[1 : len(args) + 1], named)

    owner = libraries.owner_of(function)
    if isinstance(owner, list) and function.__name__ == "append" and not context.undo_log.depth:
        return containers.call_method(context, function, args, kwargs)  # which may hold an `Either`
    if function is range:  # which takes Python's ints and NumPy's alike
        args = tuple(as_one_scalar(context, each) for each in args)
    if function is print:
        return BUILTINS[print](context, *args, **kwargs)
    return decided(context, with_values, function, *args, *kwargs.values())


def _call_users(
    context: Context, function: types.FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    context.read(Attribute(function, "__code__"))  # a notebook's autoreload replaces it
    if (definition := definition_of(function)) is not None:
        return Frame(context, function, definition).run(args, kwargs)
    places = expose(context, function, arguments := [args, tuple(kwargs.values())])
    given = [native.current(context, x) if isinstance(x, np.ndarray) else x for x in args]
    result = _unseen(context, function, places, lambda: function(*given, **kwargs))
    if type(result) is not types.GeneratorType:
        return result

    def resume(method: Callable[[], Any]) -> Any:
        places = expose(context, function, arguments)
        held = (result.gi_frame.f_locals if result.gi_frame else {}).values()
        if any(type(x) is np.ndarray and native.current(context, x) is not x for x in held):
            raise Refusal(
                f"The generator {function.__qualname__} holds a NumPy array that has been given "
                "traced data since. Write it as a loop in the function."
            )
        return _unseen(context, function, places, method)

    return context.undo_log.made(Resumed(result, resume))


def _unseen(
    context: Context, function: types.FunctionType, places: list[Place], code: Callable[[], Any]
) -> Any:
    """Run some of a user's function natively. What it leaves in those places may be new."""
    try:
        return context.undo_log.made((code(), [place.get() for place in places]))[0]
    except InvalidType as error:
        error.add_note(_NO_SOURCE.format(function.__qualname__))
        for frame, line in traceback.walk_tb(error.__traceback__):
            if not is_library(frame.f_code.co_filename):
                context.line = frame.f_code.co_filename, line
        raise context.located(error) from None


def _is_ordinary(kind: type) -> bool:
    """Whether calling it makes an instance in the usual way, unlike an enum."""
    return type(kind).__call__ is type.__call__ and not issubclass(kind, BaseException)


def _instance(context: Context, kind: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    is_generated = hasattr(kind, "__dataclass_fields__") and definition_of(kind.__init__) is None
    if issubclass(kind, tuple) and not context.is_users(kind.__init__):
        return context.undo_log.made(kind(*args, **kwargs))
    if kind.__new__ is object.__new__:
        instance = object.__new__(kind)
    else:
        instance = call(context, kind.__new__, kind, *args, **kwargs)
    context.undo_log.note_birth(instance)
    if is_generated and not hasattr(kind, "__post_init__"):
        instance.__init__(*args, **kwargs)
        context.undo_log.made(list(getattr(instance, "__dict__", {}).values()))
    elif isinstance(instance, kind):
        if initialiser := objects.special_method(context, instance, "__init__"):
            initialiser(*args, **kwargs)
        else:
            kind.__init__(instance, *args, **kwargs)
    return instance


def _call_library(
    context: Context, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    owner = libraries.owner_of(function)
    if getattr(type(function), "__hash__", None) and owner is None and function in BUILTINS:
        return BUILTINS[function](context, *args, **kwargs)
    if isinstance(function, _UNBOUND) and args and isinstance(args[0], _MUTABLE):
        is_array = isinstance(args[0], np.ndarray | Symbol)
        bound = (
            objects.get_attribute(context, args[0], function.__name__)
            if is_array
            else function.__get__(args[0])
        )
        return call(context, bound, *args[1:], **kwargs)
    if type(function) is np.vectorize and holds_traced(native.current(context, args)):
        return vectorized(context, function, args, kwargs)
    if type(function) is objects.ArrayMethod:
        return _array_method(context, function, args, kwargs)
    if isinstance(function, types.MethodWrapperType) and function.__name__ == "__setattr__":
        return objects.set_own_attribute(context, owner, *args)
    if isinstance(owner, libraries.CONTAINERS):
        return containers.call_method(context, function, args, kwargs)
    if isinstance(owner, str) and function.__name__ == "format":
        return text_of(context, lambda given, named: function(*given, **named), args, dict(kwargs))
    if is_random(function):
        return call_random(context, function, args, kwargs)
    if any(function is each for each in _ASKING_FOR_A_TYPE):
        return (substitute_for(function) or function)(*args, **kwargs)
    if libraries.is_message(function):
        if context.undo_log.is_conditional and not isinstance(function, type):
            return None  # it would tell of what may never happen
        return context.undo_log.made(function(*readable(context, args), **kwargs))
    if isinstance(owner, Iterator) and function.__name__ in ("send", "__next__"):
        native.require_fresh(context, owner)
    if isinstance(owner, Mapping) and context.outside.has(owner) and function.__name__ == "get":
        return containers.get(context, owner, *args)
    return _call_opaque(context, function, args, kwargs)


def _call_opaque(
    context: Context, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call a library function of which only its purity is known."""
    code = substitute_for(function) or function
    if is_ours(function):
        return _call_native(context, code, function, args, kwargs)
    _require_repeatable(context, function)
    native.read_instances(
        context, [libraries.owner_of(function), function, args, dict(kwargs)], set()
    )
    if context.is_users(inner := wrapped_by(function)):
        expose(context, inner, [args, tuple(kwargs.values())])
    if hasattr(type(function), "cache_info") and not holds_traced([args, kwargs]):
        return context.outside.adopted(function(*args, **kwargs))  # the cache keeps its result
    if libraries.is_pure(function):
        return _call_native(context, code, function, args, kwargs)
    with _drawing_nothing_fresh(context, function, [*args, *kwargs.values()]):
        return _call_native(context, code, function, args, kwargs)


@contextlib.contextmanager
def _drawing_nothing_fresh(context: Context, function: Any, given: list[Any]) -> Iterator[None]:
    """A library's own draws would be made only once."""
    generators = [x for x in given if isinstance(x, libraries.GENERATORS)]
    unseeded = [
        each
        for each in (*libraries.GLOBAL_GENERATORS, *generators)
        if context.generators.get(id(each), (each, context.outside.has(each) or None))[1]
        is not None
    ]
    before = pickle.dumps(list(map(libraries.state_of, unseeded)))
    yield
    if pickle.dumps(list(map(libraries.state_of, unseeded))) != before:
        raise Refusal(
            f"{libraries.name_of(function)} draws random numbers, which would be the same on each "
            "call. Draw them with NumPy's generators, or outside the function."
        )


def _require_repeatable(context: Context, function: Any) -> None:
    if libraries.varies(function):
        raise Refusal(
            f"{libraries.name_of(function)} gives something new on each call, and would be called "
            "only once. Call it outside the function, and pass its result."
        )
    owner = libraries.owner_of(function)
    if context.outside.has(owner) and libraries.changes_a_collection(function):
        raise Refusal(
            f"{libraries.name_of(function)} would change its object only once, and not on each "
            "call. Use a list or a dict, or call it outside the function."
        )
    may_change = libraries.has_state(owner) and context.undo_log.is_old(owner)
    if context.undo_log.depth and (may_change or not libraries.is_pure(function)):
        raise Refusal(
            f"{libraries.name_of(function)} would be called only once, for a loop or a branch on "
            "data. Call it before that, or outside the function."
        )


def _call_native(
    context: Context, code: Any, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """`code` is the function, or its substitute."""
    if (
        args
        and objects.has_runs(context, args[0])
        and libraries.module_of(function).startswith("numpy")
    ):
        return _call_on_stack(context, function, args, kwargs)
    if written := [each for each in _written_by(function, args, kwargs) if each is not None]:
        return native.run(context, code, args, kwargs, written)
    if not libraries.module_of(function).startswith("numpy"):
        return native.run_library(context, code, args, kwargs)
    try:
        return native.run(context, code, args, kwargs, takes_arrays=True)
    except InvalidType:
        # NumPy did not look at the traced argument, as in `np.take(table, ids)`.
        if not (args and isinstance(args[0], np.ndarray) and holds_traced([args, kwargs])):
            raise
    return native.run(context, code, [context.promotion.traced(args[0]), *args[1:]], kwargs)


def _call_on_stack(
    context: Context, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """To NumPy, a list of like arrays is their stack. Joining it need not take it apart."""
    stack, rest = objects.as_run(context, args[0]).as_array(), args[1:]
    axis = rest[0] if rest else kwargs.get("axis", 0)
    if len(rest) <= 1 and kwargs.keys() <= {"axis"}:
        if function is np.stack:
            return np.moveaxis(stack, 0, axis)
        if function is np.hstack and stack.ndim < 3:
            return stack.ravel()
        if function is np.vstack and stack.ndim < 3:
            return stack if stack.ndim == 2 else stack[:, None]
        if function in (np.concatenate, np.vstack) and axis == 0 and stack.ndim > 1:
            return stack.reshape(stack.shape[0] * stack.shape[1], *stack.shape[2:])
    return call(context, function, stack, *rest, **kwargs)


def _written_by(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a call of one of NumPy's functions writes to."""
    out = kwargs.get("out")
    written = list(out) if isinstance(out, tuple) else [out]
    if isinstance(function, np.ufunc):
        return [*written, *args[function.nin :]]
    is_at = isinstance(libraries.owner_of(function), np.ufunc) and function.__name__ == "at"
    is_in_place = getattr(function, "__name__", "").strip("_") in libraries.IN_PLACE_OPERATORS
    if (
        is_at
        or (is_in_place and libraries.module_of(function) == "_operator")
        or any(function is each for each in libraries.WRITE_TO_FIRST)
    ):
        return [*args[:1], *written]
    if libraries.module_of(function).startswith("numpy") and len(args) > 1:
        return [*written, _positional_out(function, args)]
    return written


def _positional_out(function: Any, args: Sequence[Any]) -> Any:
    try:
        names = inspect.signature(function).parameters
    except ValueError:  # some functions in C have no signature
        return None
    return dict(zip(names, args, strict=False)).get("out")


def _array_method(
    context: Context, method: objects.ArrayMethod, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    def called(array: Any, *args: Any, **kwargs: Any) -> Any:
        function = getattr(array, method.name)
        return (substitute_for(function) or function)(*args, **kwargs)

    array = method.array
    written = [kwargs.get("out"), _positional_out(getattr(array, method.name), args)]
    if method.name in libraries.WRITING_METHODS:
        written.append(array)
    if holds_traced(native.current_arguments(context, args, kwargs)):
        array = context.promotion.traced(array)
    return native.run(context, called, [array, *args], kwargs, written)
