"""Finding the syntax tree of a running function, and telling a user's code from a library's."""

import __future__

import ast
import functools
import inspect
import linecache
import os
import site
import sys
import sysconfig
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from opyard._tracing.frontend.syntax.liveness import Liveness

FunctionNode: TypeAlias = ast.FunctionDef | ast.Lambda

_INSTALLED = {*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *site.getsitepackages()}
_LIBRARIES = (
    *(f"{x}{os.sep}" for x in (*_INSTALLED, site.getusersitepackages(), Path(__file__).parents[3])),
    "<frozen ",
)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_NOT_EVALUATED = (ast.ClassDef, ast.AsyncFunctionDef, ast.Match, ast.TryStar)
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_INTROSPECTION = frozenset({"locals", "eval", "exec"})


def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES)


def is_users_module(module: types.ModuleType) -> bool:
    if (filename := getattr(module, "__file__", None)) is None:
        return module.__name__.partition(".")[0] not in sys.stdlib_module_names
    return not is_library(filename)


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is None or is_users_module(module)


def is_ours(value: Any) -> bool:
    """Whether it is one of opyard's own functions, classes or objects."""
    return package_of(value) == "opyard"


def package_of(value: Any) -> str:
    """A function's `__module__` may be that of one that it wraps."""
    if type(value) is types.MethodType:
        value = value.__func__
    if type(value) is types.FunctionType:
        name = value.__globals__.get("__name__")
    elif isinstance(value, types.ModuleType):
        name = value.__name__
    else:
        name = (value if isinstance(value, type) else type(value)).__module__
    return str(name).partition(".")[0]


class Definition:
    """A function's syntax, which compiles to the very code that is running."""

    def __init__(self, node: FunctionNode, code: types.CodeType) -> None:
        self.code, self.arguments = code, node.args
        if isinstance(node, ast.Lambda):
            self.body: list[ast.stmt] = [ast.copy_location(ast.Return(node.body), node.body)]
        else:
            self.body = node.body
        own = [each for statement in self.body for each in _in_scope(statement)]
        self.is_evaluable = not any(map(_needs_python, own))
        declared = {n for x in own if isinstance(x, ast.Global | ast.Nonlocal) for n in x.names}
        parameters = (x.arg for x in ast.iter_child_nodes(node.args) if isinstance(x, ast.arg))
        self.locals = {*parameters, *filter(None, map(_bound_name, own))} - declared
        self.liveness = Liveness(self.body, frozenset(code.co_cellvars))

    def code_of(self, node: FunctionNode) -> types.CodeType:
        """Of a function that this one defines."""
        return next(code for code in _nested(self.code) if _is_compiled_from(code, node))


def definition_of(function: types.FunctionType) -> Definition | None:
    """None if it has no source, if its file has been edited, or if it is not evaluable."""
    code = function.__code__
    if code.co_flags & _RESUMABLE:
        return None
    lines = linecache.getlines(code.co_filename, function.__globals__)
    if code.co_filename == "<string>" and "-c" in sys.orig_argv:
        lines = sys.orig_argv[sys.orig_argv.index("-c") + 1 :][:1]
    found = _definition(code, code.co_filename, "".join(lines))
    if found is None and lines:  # the module may have been reloaded since the lines were cached
        linecache.checkcache(code.co_filename)
        found = _definition(code, code.co_filename, "".join(linecache.getlines(code.co_filename)))
    return found if found and found.is_evaluable else None


@functools.lru_cache(maxsize=1024)
def _definition(code: types.CodeType, filename: str, source: str) -> Definition | None:
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        module = _parsed(source)
        around = [x for x in module.body if _first_line(x) <= code.co_firstlineno <= x.end_lineno]  # type: ignore[operator]
        # A notebook compiles each statement alone, and the code depends on the module's imports.
        imports = [x for x in module.body if x not in around and _may_import(x)]
        choices = ([*imports, *around], around)
        compiled = (x for body in choices for x in _nested(_compiled(body, filename, flags)))
        if not any(_is_running(each, code) for each in compiled):
            return None
    except SyntaxError:
        return None
    for statement in around:
        for node, owner in _functions(statement, None):
            if _is_compiled_from(code, node):
                return Definition(_mangled(node, owner), code)
    return None


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _compiled(body: list[ast.stmt], filename: str, flags: int) -> types.CodeType:
    with warnings.catch_warnings(action="ignore"):
        code: types.CodeType = compile(ast.Module(body, []), filename, "exec", flags, True)
    return code


def _is_running(compiled: types.CodeType, code: types.CodeType) -> bool:
    """pytest compiles each `assert` to more code, with names that start with @."""
    if not any(name[0] == "@" for each in (code, *_nested(code)) for name in each.co_names):
        return compiled == code
    is_alike = (compiled.co_name, compiled.co_firstlineno) == (code.co_name, code.co_firstlineno)
    return is_alike and set(compiled.co_names) <= set(code.co_names)


def _may_import(statement: ast.stmt) -> bool:
    return any(isinstance(x, ast.Import | ast.ImportFrom) for x in _in_scope(statement))


def _first_line(node: Any) -> int:
    return min(int(each.lineno) for each in (node, *getattr(node, "decorator_list", ())))


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _nested(constant)


def _functions(node: ast.AST, owner: str | None) -> Iterator[tuple[FunctionNode, str | None]]:
    """The innermost first, each with the name of the class that it is in."""
    for child in ast.iter_child_nodes(node):
        yield from _functions(child, node.name if isinstance(node, ast.ClassDef) else owner)
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        yield node, owner


def _is_compiled_from(code: types.CodeType, node: FunctionNode) -> bool:
    """Several lambdas may start on one line, so the positions of the instructions decide."""
    if code.co_firstlineno != _first_line(node):
        return False
    if isinstance(node, ast.FunctionDef):
        return code.co_name == node.name
    body: Any = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c or d]
    is_inside = bool(spans) and all(start <= first and last <= end for first, last in spans)
    inner = (each for each, _ in _functions(body, None))
    is_of = functools.partial(_is_compiled_from, code)
    return code.co_name == "<lambda>" and is_inside and not any(map(is_of, inner))


def _mangled(node: FunctionNode, owner: str | None) -> FunctionNode:
    """In a class `A`, `self.__x` means `self._A__x`. Doing this twice changes nothing."""
    for each in ast.walk(node) if owner and owner.lstrip("_") else ():
        for field in ("id", "attr", "arg") if not isinstance(each, ast.keyword) else ():
            name = getattr(each, field, "")
            if name.startswith("__") and not name.endswith("__"):
                setattr(each, field, f"_{str(owner).lstrip('_')}{name}")
    return node


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Those that belong to the function that `node` is in, and to no function inside that."""
    yield node
    if isinstance(node, ast.comprehension):  # whose targets are the comprehension's own
        children: Any = [node.iter, *node.ifs]
    else:
        children = () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node)
    for child in children:
        yield from _in_scope(child)


def _bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()):
            return name
        case ast.FunctionDef(name=name) | ast.ExceptHandler(name=name):
            return name
        case ast.alias(imported, alias):
            return alias or imported.partition(".")[0]
    return None


def _needs_python(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return node.func.id in _INTROSPECTION or (node.func.id == "vars" and not node.args)
    return isinstance(node, _NOT_EVALUATED) or bool(getattr(node, "type_params", ()))
