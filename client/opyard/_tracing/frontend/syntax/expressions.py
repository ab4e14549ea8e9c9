"""Evaluating expressions, in the scope of one call or of a comprehension in it."""

import ast
import builtins
import copy
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opyard._core.errors import Error, InvalidType
from opyard._tracing.frontend.calls import objects, operators
from opyard._tracing.frontend.calls.texts import text_of
from opyard._tracing.frontend.context import Context, new_variable
from opyard._tracing.frontend.control.branches import branch, decided
from opyard._tracing.frontend.control.loops import Ending, Generated, Loop
from opyard._tracing.frontend.state.places import DEAD, UNSET, Entry, Place, Variable
from opyard._tracing.frontend.state.values import Either, Refusal, holds_traced
from opyard._tracing.frontend.syntax.sources import Definition, FunctionNode

_CONVERSIONS: dict[int, Callable[[Any], Any]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


class Scope:
    def __init__(
        self, context: Context, function: types.FunctionType, definition: Definition
    ) -> None:
        self.context, self.function, self.definition = context, function, definition
        free = function.__code__.co_freevars
        self.variables = {x.name: x for x in map(Variable, function.__closure__ or (), free)}
        self.variables |= {name: new_variable(context, name, UNSET) for name in definition.locals}

    def at(self, node: ast.expr | ast.stmt) -> None:
        self.context.site = node
        self.context.line = self.definition.code.co_filename, node.lineno

    def value(self, node: ast.expr) -> Any:
        return getattr(self, f"_{type(node).__name__}")(node)

    def apply(self, node: ast.expr | ast.stmt, operation: Any, *operands: Any) -> Any:
        """`operation(context, *operands)`."""

        def applied(*given: Any) -> Any:
            try:
                return operation(self.context, *given)
            except (TypeError, AttributeError) as error:
                # Python fails too, if it ever comes here. Another path may have set the value.
                if not isinstance(error, InvalidType) and "NoneType" in str(error):
                    self.context.raised = error
                raise
            except (IndexError, KeyError) as error:
                if not isinstance(error, Error):  # so it is a list's or a dict's
                    self.context.raised = error
                raise

        self.at(node)
        return decided(self.context, applied, *operands)

    def place(self, name: str) -> Place:
        return self.variables.get(name) or Entry(self.function.__globals__, name)

    def assign(self, target: ast.expr, value: Any) -> None:
        """With UNSET, it is deleted."""
        context = self.context
        match target:
            case ast.Name(name):
                context.undo_log.store(self.place(name), value)
            case ast.Attribute(owner, name):
                self.store_attribute(target, self.value(owner), name, value)
            case ast.Subscript(owner, key):
                self.store_item(target, self.value(owner), self.value(key), value)
            case ast.Tuple(parts) | ast.List(parts):
                items = [UNSET] * len(parts) if value is UNSET else self._unpacked(target, value)
                for part, item in zip(parts, items, strict=True):
                    self.assign(part.value if isinstance(part, ast.Starred) else part, item)

    def store_attribute(self, node: ast.expr, holder: Any, name: str, value: Any) -> None:
        self.apply(node, lambda context, x: objects.set_attribute(context, x, name, value), holder)

    def store_item(self, node: ast.expr, container: Any, key: Any, value: Any) -> None:
        self._with_key(node, lambda c, x, k: objects.set_item(c, x, k, value), container, key)

    def load_item(self, node: ast.expr, container: Any, key: Any) -> Any:
        return self._with_key(node, objects.get_item, container, key)

    def _with_key(self, node: ast.expr, operation: Any, container: Any, key: Any) -> Any:
        if type(key) is not tuple:
            return self.apply(node, operation, container, key)
        return self.apply(node, lambda c, x, *items: operation(c, x, items), container, *key)

    def _unpacked(self, target: Any, value: Any) -> Any:
        stars = [at for at, part in enumerate(target.elts) if isinstance(part, ast.Starred)]
        wanted = len(target.elts) - len(stars)

        def unpack(context: Context, value: Any) -> tuple[Any, ...]:
            items = objects.listed(context, value)
            if len(items) < wanted or (len(items) > wanted and not stars):
                how = "not enough" if len(items) < wanted else "too many"
                raise ValueError(f"{how} values to unpack (expected {wanted}, got {len(items)})")
            for at in stars:
                rest = slice(at, at + len(items) - wanted)
                items[rest] = [self._new(items[rest])]
            return tuple(items)

        return self.apply(target, unpack, value)

    def flag(self, node: ast.expr) -> Any:
        """The truth of an expression whose value is not needed: a bool, or a traced one."""
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return self.context.negation(self.flag(operand))
            case ast.BoolOp(op, operands):
                codes = [functools.partial(self.flag, each) for each in operands]
                return self._short_circuit(node, isinstance(op, ast.Or), codes, is_flag=True)
        value = self.value(node)
        self.at(node)
        return operators.truth(self.context, value)

    def _short_circuit(
        self, node: ast.expr, stops_at: bool, codes: Sequence[Callable[[], Any]], *, is_flag: bool
    ) -> Any:
        value = codes[0]()
        if len(codes) == 1:
            return value
        self.at(node)
        rest = functools.partial(self._short_circuit, node, stops_at, codes[1:], is_flag=is_flag)
        flag = operators.truth(self.context, value)

        def stopped() -> Any:
            return stops_at if is_flag else value

        if_true, if_false = (stopped, rest) if stops_at else (rest, stopped)
        return branch(self.context, flag, if_true, if_false)

    def _new(self, made: Any) -> Any:
        self.context.undo_log.note_birth(made)
        return made

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        value = self.context.read(self.place(node.id))
        if value is UNSET and node.id not in self.variables:
            value = getattr(builtins, node.id, UNSET)
        if value is UNSET or value is DEAD or type(value) is Either:
            self.at(node)
            return self._when_set(node.id, value)
        return value

    def _when_set(self, name: str, value: Any) -> Any:
        context = self.context
        if value is DEAD:
            raise Refusal(f"The value of {name} was not kept. Set it again after the try or with.")
        if name in self.variables:
            error: NameError = UnboundLocalError(f"The variable {name!r} has no value here.")
        else:
            error = NameError(f"name {name!r} is not defined", name=name)
        if value is UNSET:
            context.raised = error
            raise error
        if type(value := context.resolved(value)) is not Either or not value.may_be(UNSET):
            return value
        if_true, if_false = (functools.partial(self._when_set, name, x) for x in value.sides)
        return branch(context, value.flag, if_true, if_false)

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, value := self.value(node.value))
        return value

    def _Attribute(self, node: ast.Attribute) -> Any:
        return self.apply(node, objects.get_attribute, self.value(node.value), node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.load_item(node, self.value(node.value), self.value(node.slice))

    def _Slice(self, node: ast.Slice) -> Any:
        bounds = (each and self.value(each) for each in (node.lower, node.upper, node.step))
        return self.apply(node, lambda _, *given: slice(*given), *bounds)

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self.flag(node)
        return self.apply(node, operators.unary, node.op, self.value(node.operand))

    def _BinOp(self, node: ast.BinOp) -> Any:
        return self.apply(
            node, operators.binary, node.op, *map(self.value, (node.left, node.right))
        )

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        codes = [functools.partial(self.value, each) for each in node.values]
        return self._short_circuit(node, isinstance(node.op, ast.Or), codes, is_flag=False)

    def _Compare(self, node: ast.Compare) -> Any:
        return self._chained(node, self.value(node.left), 0)

    def _chained(self, node: ast.Compare, left: Any, at: int) -> Any:
        right = self.value(node.comparators[at])
        result = self.apply(node, operators.compare, node.ops[at], left, right)
        if at + 1 == len(node.ops):
            return result
        codes = [lambda: result, lambda: self._chained(node, right, at + 1)]
        return self._short_circuit(node, False, codes, is_flag=False)

    def _IfExp(self, node: ast.IfExp) -> Any:
        flag = self.flag(node.test)
        self.at(node)
        paths = (functools.partial(self.value, each) for each in (node.body, node.orelse))
        return branch(self.context, flag, *paths)

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.apply(
                    node, lambda c, x: (*objects.listed(c, x),), self.value(node.value)
                )
            else:
                items.append(self.value(node))
        return items

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self._items(node.elts))

    def _List(self, node: ast.List) -> Any:
        return self._new(self._items(node.elts))

    def _Set(self, node: ast.Set) -> Any:
        return self._new({objects.as_key(self.context, x) for x in self._items(node.elts)})

    def _Dict(self, node: ast.Dict) -> Any:
        made: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                made.update(self._entries(self.value(value)))
            else:
                known = objects.as_key(self.context, self.value(key))
                made[known] = self.value(value)
        return self._new(made)

    def _entries(self, mapping: Any) -> Iterator[tuple[Any, Any]]:
        keys = objects.listed(
            self.context, mapping if isinstance(mapping, dict) else mapping.keys()
        )
        return ((key, objects.get_item(self.context, mapping, key)) for key in keys)

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        return text_of(self.context, "".join, tuple(map(self.value, node.values)))

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        value, spec = (
            self.value(node.value),
            self.value(node.format_spec) if node.format_spec else "",
        )
        self.at(node)
        convert = _CONVERSIONS.get(node.conversion, lambda x: x)
        return text_of(self.context, lambda x, spec: format(convert(x), spec), value, spec)

    def _Call(self, node: ast.Call) -> Any:
        function = self.value(node.func)
        if function is globals:
            return self.function.__globals__
        if function is super and not node.args:
            first = self.definition.code.co_varnames[0]
            return super(self.variables["__class__"].get(), self.variables[first].get())
        args = self._items(node.args)
        pairs = [
            pair
            for each in node.keywords
            for value in [self.value(each.value)]
            for pair in ([(each.arg, value)] if each.arg else self._entries(value))
        ]
        self.at(node)
        if len(kwargs := dict(pairs)) != len(pairs):
            raise TypeError("A keyword argument is given twice.")
        result = self.context.call(function, *args, **kwargs)
        self.at(node)
        return result

    def _Lambda(self, node: ast.Lambda) -> Any:
        return self.defined(node)

    def defined(self, node: FunctionNode) -> types.FunctionType:
        """A real function, which shares the cells of this call's variables."""
        code, given = self.definition.code_of(node), node.args
        cells = tuple(self.variables[name].holder for name in code.co_freevars)
        defaults = tuple(map(self.value, given.defaults))
        function = types.FunctionType(code, self.function.__globals__, None, defaults, cells)
        named = zip(given.kwonlyargs, given.kw_defaults, strict=True)
        function.__kwdefaults__ = {x.arg: self.value(default) for x, default in named if default}
        return self._new(function)  # type: ignore[no-any-return]

    def _inner(self, clauses: Sequence[ast.comprehension]) -> tuple["Scope", Any]:
        """A comprehension's scope, and its first iterable, which belongs to the scope around it."""
        first, inner = self.value(clauses[0].iter), copy.copy(self)
        targets = (x for clause in clauses for x in ast.walk(clause.target))
        names = {x.id for x in targets if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        inner.variables = self.variables | {x: new_variable(self.context, x, DEAD) for x in names}
        return inner, first

    def _comprehend(
        self,
        node: Any,
        clauses: Sequence[ast.comprehension],
        iterable: Any,
        emit: Callable[[], Ending],
    ) -> Ending:
        context, (clause, *rest) = self.context, clauses

        def passed() -> Any:
            return self._comprehend(node, rest, self.value(rest[0].iter), emit) if rest else emit()

        def body(item: Any) -> Any:
            self.assign(clause.target, item)
            tests: list[Any] = [functools.partial(self.flag, each) for each in clause.ifs] or [
                lambda: True
            ]
            flag = self._short_circuit(node, False, tests, is_flag=True)
            ending = branch(context, flag, passed, lambda: None)
            if context.undo_log.depth:
                self._forget(clause.target)
            return ending

        self.at(node)
        loop = Loop(context, clause, has_inner_loop=bool(rest))
        return decided(context, lambda x: loop.over(objects.iterated(context, x), body), iterable)  # type: ignore[no-any-return]

    def _forget(self, target: ast.expr) -> None:
        for each in ast.walk(target):
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                self.assign(each, DEAD)

    def _ListComp(self, node: ast.ListComp | ast.SetComp) -> Any:
        (inner, first), made = self._inner(node.generators), self._new([])

        def append() -> None:
            self.context.call(made.append, inner.value(node.elt))

        inner._comprehend(node, node.generators, first, append)
        return made

    def _SetComp(self, node: ast.SetComp) -> Any:
        items = objects.listed(self.context, self._ListComp(node))
        return self._new({objects.as_key(self.context, each) for each in items})

    def _DictComp(self, node: ast.DictComp) -> Any:
        (inner, first), made = self._inner(node.generators), self._new({})

        def store() -> None:
            inner.store_item(node, made, inner.value(node.key), inner.value(node.value))

        inner._comprehend(node, node.generators, first, store)
        return made

    def _GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        (inner, first), clauses = self._inner(node.generators), node.generators

        def over(body: Callable[[Any], Ending]) -> Ending:
            return inner._comprehend(node, clauses, first, lambda: body(inner.value(node.elt)))

        return self._new(Generated(inner._generated(node, clauses, first), over))

    def _generated(
        self, node: ast.GeneratorExp, clauses: Sequence[ast.comprehension], iterable: Any
    ) -> Iterator[Any]:
        clause, *rest = clauses
        for item in objects.iterated(self.context, iterable):
            self.assign(clause.target, item)
            if not all(map(self._known, clause.ifs)):
                continue
            if rest:
                yield from self._generated(node, rest, self.value(rest[0].iter))
            else:
                yield self.value(node.elt)

    def _known(self, test: ast.expr) -> Any:
        if holds_traced(flag := self.flag(test)):
            raise Refusal("A generator's `if` cannot depend on data. Write a list comprehension.")
        return flag
