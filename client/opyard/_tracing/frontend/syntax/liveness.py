"""Which local variables may still be read after each statement. No loop or branch gives others."""

import ast
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

Names: TypeAlias = frozenset[str]

_NONE: Names = frozenset()


class _Targets(NamedTuple):
    """What is live where `break` and `continue` lead."""

    of_break: Names = _NONE
    of_continue: Names = _NONE


class Liveness:
    def __init__(self, body: Sequence[ast.stmt], shared: Names) -> None:
        """Inner functions may read the `shared` variables at any time."""
        self.after: dict[ast.stmt, Names] = {}
        """For a jump, those where it leads."""
        self.around: dict[ast.stmt, Names] = {}
        """Those after it, and those where any jump in it may lead."""
        self.at_head: dict[ast.stmt, Names] = {}
        self.in_body: dict[ast.stmt, Names] = {}
        """For a loop, those that its first step, or anything after that, may read."""
        self._reads: dict[ast.AST, Names] = {}
        tries = [x for statement in body for x in ast.walk(statement) if isinstance(x, ast.Try)]
        recovery = (part for each in tries for part in (*each.handlers, *each.finalbody))
        self.always = shared.union(*map(self.read_by, recovery))
        self._block(body, _NONE, _Targets())

    def _block(self, statements: Sequence[ast.stmt], live: Names, targets: _Targets) -> Names:
        """Those that are live before it, given those after it."""
        for statement in reversed(statements):
            match statement:
                case ast.Break():
                    live = targets.of_break
                case ast.Continue():
                    live = targets.of_continue
                case ast.Return() | ast.Raise():
                    live = _NONE
            self.after[statement], self.around[statement] = live, live.union(*targets)
            live = self._before(statement, live, targets)
        return live

    def _before(self, statement: ast.stmt, live: Names, targets: _Targets) -> Names:
        match statement:
            case ast.If(test, body, orelse):
                paths = (self._block(each, live, targets) for each in (body, orelse))
                return self.read_by(test).union(*paths)
            case ast.While(test):
                return self._loop(statement, self.read_by(test), _NONE, live, targets)
            case ast.For(target, iterable):
                head = self._loop(statement, self.read_by(target), _bound(target), live, targets)
                return head | self.read_by(iterable)
            case ast.With(items, body):
                return self._block(body, live, targets).union(live, *map(self.read_by, items))
            case ast.Try(body, handlers, orelse, finalbody):
                self._block(finalbody, live, targets)
                caught = [self._block(handler.body, live, targets) for handler in handlers]
                return self._block([*body, *orelse], live.union(*caught), targets).union(*caught)
            case ast.Assign(assigned):
                live = live.difference(*map(_bound, assigned))
        return live | self.read_by(statement)

    def _loop(
        self, loop: ast.For | ast.While, reads: Names, binds: Names, live: Names, outer: _Targets
    ) -> Names:
        head = reads | self._block(loop.orelse, live, outer)
        while True:
            self.in_body[loop] = reads | (
                self._block(loop.body, head, _Targets(live, head)) - binds
            )
            if self.in_body[loop] <= head:
                self.at_head[loop] = head
                return head
            head |= self.in_body[loop]

    def read_by(self, node: ast.AST) -> Names:
        if node not in self._reads:
            names = (x for x in ast.walk(node) if isinstance(x, ast.Name))
            updated = (x.target for x in ast.walk(node) if isinstance(x, ast.AugAssign))
            self._reads[node] = frozenset(
                x.id for x in names if not isinstance(x.ctx, ast.Store)
            ).union(*map(_bound, updated))
        return self._reads[node]


def _bound(target: ast.expr) -> Names:
    match target:
        case ast.Name(name):
            return frozenset({name})
        case ast.Tuple(parts) | ast.List(parts):
            return _NONE.union(*map(_bound, parts))
    return _NONE
