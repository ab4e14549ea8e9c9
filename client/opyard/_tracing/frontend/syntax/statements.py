"""Running the statements of one call of a user's function."""

import ast
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opyard._core.errors import InvalidType
from opyard._core.lengths.owner import Unknown
from opyard._tracing.frontend.calls import objects, operators
from opyard._tracing.frontend.calls.texts import readable
from opyard._tracing.frontend.context import Context, new_variable
from opyard._tracing.frontend.control.branches import branch, decided
from opyard._tracing.frontend.control.loops import FROM_THE_SERVER, Ending, Jump, Loop
from opyard._tracing.frontend.state.places import DEAD, UNSET
from opyard._tracing.frontend.state.values import Either, Refusal
from opyard._tracing.frontend.syntax.expressions import Scope
from opyard._tracing.frontend.syntax.sources import Definition
from opyard._tracing.frontend.syntax.tracebacks import add_frame

_NOT_THE_PROGRAMS = (InvalidType, Unknown, *FROM_THE_SERVER)
"""NumPy would not have raised these, so the function must not handle them."""
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)


class Frame(Scope):
    def __init__(
        self, context: Context, function: types.FunctionType, definition: Definition
    ) -> None:
        super().__init__(context, function, definition)
        self._result = new_variable(context, "the result", DEAD)
        self._line = definition.code.co_firstlineno

    def at(self, node: ast.expr | ast.stmt) -> None:
        super().at(node)
        self._line = node.lineno

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        context = self.context
        for name, value in self._bound(args, kwargs).items():
            self.variables[name].set(value)
        try:
            ending = self.block(self.definition.body)
            return decided(context, lambda jump: self._result.get() if jump else None, ending)
        except Exception as error:
            add_frame(located := context.located(error), self.definition.code, self._line)
            if located is error:
                raise
            raise located from None

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            bound = inspect.signature(self.function, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.function.__qualname__}(): {error}") from None
        bound.apply_defaults()
        if rest := self.definition.arguments.kwarg:
            self._new(bound.arguments[rest.arg])
        return bound.arguments

    def block(self, statements: Sequence[ast.stmt]) -> Ending:
        for at, statement in enumerate(statements):
            ending = self._statement(statement)
            if type(ending) is Either and (rest := statements[at + 1 :]):
                self.at(statement)
                return self._otherwise(ending, functools.partial(self._path, rest, rest[-1]))
            if ending is not None:
                return ending
        return None

    def _otherwise(self, ending: Ending, code: Callable[[], Ending]) -> Ending:
        return decided(self.context, lambda jump: jump or code(), ending)  # type: ignore[no-any-return]

    def _path(self, statements: Sequence[ast.stmt], last: ast.stmt) -> Ending:
        """A block, which leads to what follows `last`."""
        if (ending := self.block(statements)) is None:
            self._keep(self.definition.liveness.after[last])
        elif type(ending) is Either:
            self._keep(self.definition.liveness.around[last])
        return ending

    def _keep(self, live: frozenset[str], *, always: bool = False) -> None:
        """So that no loop or branch gives the other variables."""
        if self.context.undo_log.depth or always:
            for name in self.definition.locals - live - self.definition.liveness.always:
                if self.variables[name].get() is not DEAD:
                    self.context.undo_log.store(self.variables[name], DEAD)

    def _statement(self, node: ast.stmt) -> Ending:
        self.at(node)
        run = functools.partial(getattr(self, f"_{type(node).__name__}"), node)
        if not isinstance(node, _SIMPLE) or _only_moves(node):
            return run()  # type: ignore[no-any-return]
        # One branch for the whole statement keeps its views and its temporaries inside.
        names = sorted(self.definition.liveness.read_by(node) & self.variables.keys())
        held = (self.context.resolved(self.variables[name].get()) for name in names)
        open_values = [x for x in held if type(x) is Either and not x.may_be(UNSET)]
        if not open_values:
            return run()  # type: ignore[no-any-return]
        return decided(self.context, lambda *_: run() or self._path([], node), *open_values)  # type: ignore[no-any-return]

    def _Expr(self, node: ast.Expr) -> None:
        self.value(node.value)

    def _Pass(self, node: ast.stmt) -> None:
        pass

    _Global = _Nonlocal = _Pass

    def _Assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.value(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        def updated(old: Any) -> Any:
            return self.apply(node, operators.in_place, node.op, old, self.value(node.value))

        match target := node.target:
            case ast.Name():
                self.assign(target, updated(self._Name(target)))
            case ast.Attribute(owner, name):
                holder = self.value(owner)
                new = updated(self.apply(node, objects.get_attribute, holder, name))
                self.store_attribute(target, holder, name, new)
            case ast.Subscript(owner, index):
                holder, key = self.value(owner), self.value(index)
                self.store_item(target, holder, key, updated(self.load_item(target, holder, key)))

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            self.assign(target, UNSET)

    def _Return(self, node: ast.Return) -> Ending:
        self.context.undo_log.store(self._result, node.value and self.value(node.value))
        return self._jump(node, Jump.RETURN)

    def _Break(self, node: ast.Break) -> Ending:
        return self._jump(node, Jump.BREAK)

    def _Continue(self, node: ast.Continue) -> Ending:
        return self._jump(node, Jump.CONTINUE)

    def _jump(self, node: ast.stmt, jump: Jump) -> Jump:
        self._keep(self.definition.liveness.after[node])
        return jump

    def _If(self, node: ast.If) -> Ending:
        flag = self.flag(node.test)
        self.at(node)
        paths = (functools.partial(self._path, each, node) for each in (node.body, node.orelse))
        return branch(self.context, flag, *paths)  # type: ignore[no-any-return]

    def _For(self, node: ast.For) -> Ending:
        def body(item: Any) -> Ending:
            self.assign(node.target, item)
            return self._path(node.body, node.body[-1])

        def over(context: Context, iterable: Any) -> Ending:
            items = objects.iterated(context, iterable)
            return self._loop(node, surely_runs=objects.has_items(items)).over(items, body)

        return self._after_loop(node, self.apply(node, over, self.value(node.iter)))

    def _While(self, node: ast.While) -> Ending:
        is_endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        test = functools.partial(self.flag, node.test)
        body = functools.partial(self._path, node.body, node.body[-1])
        return self._after_loop(node, self._loop(node, surely_runs=is_endless).until(test, body))

    def _loop(self, node: ast.For | ast.While, *, surely_runs: bool) -> Loop:
        liveness = self.definition.liveness
        self._keep((liveness.in_body if surely_runs else liveness.at_head)[node], always=True)
        inner = (x for statement in node.body for x in ast.walk(statement))
        is_nested = any(isinstance(each, ast.For | ast.While) for each in inner)
        return Loop(self.context, node, has_inner_loop=is_nested)

    def _after_loop(self, node: ast.For | ast.While, ending: Ending) -> Ending:
        def finish(jump: Jump | None) -> Ending:
            if jump is None:
                return self._path(node.orelse, node) if node.orelse else None
            return None if jump is Jump.BREAK else jump

        self.at(node)
        return decided(self.context, finish, ending)  # type: ignore[no-any-return]

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators = list(map(self.value, node.decorator_list))
        function = self.defined(node)
        for decorator in reversed(decorators):
            function = self.context.call(decorator, function)
        self.context.undo_log.store(self.place(node.name), function)

    def _Import(self, node: ast.Import) -> None:
        for alias in node.names:
            module, top = importlib.import_module(alias.name), alias.name.partition(".")[0]
            value = module if alias.asname else sys.modules[top]
            self.context.undo_log.store(self.place(alias.asname or top), value)

    def _ImportFrom(self, node: ast.ImportFrom) -> None:
        names = [alias.name for alias in node.names]
        module = __import__(node.module or "", self.function.__globals__, {}, names, node.level)
        for alias in node.names:
            value = objects.get_attribute(self.context, module, alias.name)
            self.context.undo_log.store(self.place(alias.asname or alias.name), value)

    def _Raise(self, node: ast.Raise) -> None:
        error: Any = self.value(node.exc) if node.exc else sys.exception()
        error = error() if isinstance(error, type) else error
        if node.cause:
            error.__cause__ = self.value(node.cause)
        self.at(node)
        self.context.raised = error
        raise error

    def _Assert(self, node: ast.Assert) -> None:
        def fail() -> None:
            self.context.raised = AssertionError(
                *[readable(self.context, self.value(node.msg))] if node.msg else ()
            )
            raise self.context.raised

        if __debug__:
            failed = self.context.negation(self.flag(node.test))
            self.at(node)
            branch(self.context, failed, fail, lambda: None)

    def _Try(self, node: ast.Try) -> Ending:
        try:
            ending = self._handled(node)
        finally:
            last = self.block(node.finalbody)
        return ending if last is None else self._otherwise(last, lambda: ending)

    def _handled(self, node: ast.Try) -> Ending:
        context, failures = self.context, len(self.context.trace.failures)
        try:
            ending = self.block(node.body)
        except _NOT_THE_PROGRAMS:
            raise
        except Exception as error:
            self._require_none_caught(node, context.trace.failures[failures:])
            handler = self._handler(node, type(error))
            if handler is None:
                raise
            if handler.name:
                context.undo_log.store(self.place(handler.name), context.undo_log.made(error))
            return self.block(handler.body)
        self._require_none_caught(node, context.trace.failures[failures:])
        return self._otherwise(ending, lambda: self.block(node.orelse)) if node.orelse else ending

    def _handler(self, node: ast.Try, kind: type) -> ast.ExceptHandler | None:
        matching = (x for x in node.handlers if not x.type or issubclass(kind, self.value(x.type)))
        return next(matching, None)

    def _require_none_caught(self, node: ast.Try, failures: Sequence[type]) -> None:
        if caught := [kind for kind in dict.fromkeys(failures) if self._handler(node, kind)]:
            self.at(node)
            raise Refusal(
                f"This try would catch the {caught[0].__name__} that data may cause in it, but "
                "such an error ends the whole call. Test for the case with `if`."
            )

    def _With(self, node: ast.With, at: int = 0) -> Ending:
        if at == len(node.items):
            return self.block(node.body)
        context, item = self.context, node.items[at]
        manager, failures = self.value(item.context_expr), len(context.trace.failures)
        leave = objects.get_attribute(context, manager, "__exit__")
        entered = context.call(objects.get_attribute(context, manager, "__enter__"))
        if item.optional_vars:
            self.assign(item.optional_vars, entered)
        try:
            ending = self._With(node, at + 1)
        except BaseException as error:
            is_handled = leave(type(error), error, error.__traceback__)
            if (
                not is_handled
                or isinstance(error, _NOT_THE_PROGRAMS)
                or not isinstance(error, Exception)
            ):
                raise
            return None
        kinds = context.trace.failures[failures:]
        suppressed = getattr(manager, "_exceptions", ())  # of contextlib.suppress
        suppresses_all = context.call(leave, None, None, None) is True
        if any(suppresses_all or issubclass(kind, suppressed) for kind in kinds):
            raise Refusal(
                "An error that data causes ends the whole call, and cannot be suppressed."
            )
        return ending


def _only_moves(node: ast.stmt) -> bool:
    """As `a, b = b, a` does."""
    kinds = (ast.Name, ast.Tuple, ast.Load, ast.Store, ast.Constant, ast.Assign, ast.Return)
    return all(isinstance(each, kinds) for each in ast.walk(node))
