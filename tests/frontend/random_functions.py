"""Seeded random Python modules, whose function `main` a scientist might have written.

Every float is a small multiple of a quarter, so no order of a sum changes a result, and results can
be compared exactly.
"""

import contextlib
import random

LENGTH = 6

_STATE = """\
import math

import numpy as np

SCALE, OFFSET, ENABLED = 1.5, 2, True
TABLE = np.arange(6) * 0.75
calls = 0
config = {"gain": 0.5, "steps": 3, "bias": np.ones(6)}
history = []


class Model:
    def __init__(self):
        self.weights, self.rate, self.count = np.arange(6.0) - 2, 0.25, 0

    def score(self, vector):
        return (vector * np.floor(self.weights)).sum() % 16 + self.rate

    def nudge(self, amount):
        self.count += 1
        self.weights = (self.weights + amount) % 8


model = Model()


def make():
    level, buffer = 1.0, np.zeros(6)

    def peek():
        return level, buffer

    def poke(value):
        nonlocal level
        level = value
"""
_PARAMETERS = {
    "x": "vector",
    "y": "vector",
    "m": "matrix",
    "k": "indices",
    "t": "float",
    "n": "int",
}
_OUTSIDE = {
    "float": ["SCALE", "model.rate", 'config["gain"]', "level"],
    "int": ["OFFSET", "model.count", 'config["steps"]', "calls"],
    "bool": ["ENABLED"],
    "vector": ["TABLE", "model.weights", 'config["bias"]', "buffer"],
}
_FIXED = {"SCALE", "OFFSET", "ENABLED", "TABLE", "buffer", 'config["steps"]', "m", "k", "n"}
"""The function never rebinds these."""

_EXPRESSIONS = {
    "int": [
        *("({int} + {int})", "({int} - {int})", "({int} * {small})", "({int} // {small})"),
        *("({int} % {small})", "k[{index}]", "int({float})", "abs({int})", "len({vector})"),
        *("min({int}, {int})", "max({int}, {int})", "({int} if {bool} else {int})"),
        *("(int({bool}) + {int})", "int({vector}.argmax())", "math.floor({float})"),
        *("({vector} > {float}).sum()", "({int} & 3)", "round({float})"),
        *("np.int32({int})", "(int({bool}) - int({bool}))", "divmod({int}, {small})[{bit}]"),
        "len([a for a in {vector} if a > {float}])",
    ],
    "float": [
        *("({float} + {float})", "({float} - {float})", "({float} * {int} % 16)", "(-{float})"),
        *("{vector}[{index}]", "{vector}[{index}]", "m[{index}, {index}]", "{vector}.sum()"),
        *("float({float})", "float({int})", "np.float64({float})", "abs({float})"),
        *("max({float}, {float})", "min({float}, {float})", "({float} if {bool} else {float})"),
        *("{vector}[:{index}].sum()", "{vector}.max()", "model.score({vector})"),
        *("({float} // 2)", "np.sum([{float}, {float}])", "math.fabs({float})"),
        *("np.float32({float})", "{vector}[{index}].item()", "(lambda z: z + {float})({float})"),
        *("sum([{float} * each for each in range(3)])", "sum(a for a in {vector} if a > {float})"),
        *("max({vector})", "min(a - b for a, b in zip({vector}, {vector}))", "pair[{bit}]"),
        *("m[{index}, 1:{index}].sum()", "{vector}[{vector} > {float}].sum()", 'own["total"]'),
    ],
    "bool": [
        *("({float} > {float})", "({float} <= {float})", "({int} < {int})", "({int} % 2 == 0)"),
        *("({bool} and {bool})", "({bool} or {bool})", "(not {bool})", "({float} / 3 > {int})"),
        *("({vector} > {float}).any()", "(0 <= {int} < 4)", "({vector}[{index}] > 1)"),
        *("all(a < {float} for a in {vector})", "({int} in (1, 2, 5))", "({vector} is {vector})"),
    ],
    "vector": [
        *("({vector} + {vector})", "({vector} - {float})", "({vector} * {int} % 16)"),
        *("np.where({vector} > {float}, {vector}, {float})", "np.roll({vector}, 1)"),
        *("{vector}.copy()", "np.zeros(6)", "np.full(6, {float})", "np.cumsum({vector})"),
        *("np.maximum({vector}, {vector})", "{vector}[k % 6]", "m.sum(axis=0)"),
        "np.array([{float}, {float}, 0.5, {int}, 1, 2])",
        *("{vector}.astype(np.float32)", "({vector} if {bool} else {vector})"),
        "np.array([a + {float} for a in {vector}])",
    ],
}
_VIEWS = [
    "{vector}",
    "{vector}[::-1]",
    "m[{index}]",
    "m[:, {index}]",
    "m.T[2]",
    "np.asarray({vector})",
]
_WRITES = [
    *("{vector}[{index}] = {float} % 16", "{vector}[{index}] += {float} % 4"),
    *("m[{index}, {index}] = {float} % 16", "m[{index}] = {any_vector} % 16"),
    *("{vector}[1:] = {any_vector}[:-1] % 16", "{vector}[:{index}] = {float} % 16"),
    *("{vector}[...] = {any_vector} % 8", "{vector}[{any_vector} > {float}] = 0.5"),
    *("k[{index}] = {int} % 6", "model.nudge({float} % 4)"),
    *('own["total"] = {float} % 16', "pair[{bit}] = {float} % 16", "pair.reverse()"),
    *("np.add({vector}, 0.5, out={vector})", "{vector}.sort()", "m[1:, ::-1] = m[:-1]"),
    *("{vector}[[{index}, {index}]] = 1.25", "{vector}[2:4] = [{float} % 16, 0.5]"),
]
_SHARES = {
    "assign": 8,
    "define": 5,
    "write": 7,
    "update": 4,
    "swap": 2,
    "alias": 2,
    "call": 2,
    "branch": 5,
    "loop": 5,
    "collect": 1,
    "leave": 3,
    "record": 1,
    "check": 1,
}
_NESTED = ("branch", "loop", "collect")


class _Writer:
    def __init__(self, rng):
        self._rng, self.lines, self._depth = rng, [], 1
        self._names, self._helpers, self._counters = 0, [], []
        self._scope, self._loops, self._gives = {}, 0, ()

    def _line(self, text):
        self.lines.append("    " * self._depth + text)

    def _name(self, prefix):
        self._names += 1
        return f"{prefix}{self._names}"

    @contextlib.contextmanager
    def _block(self, head, *, is_loop=False, counter=None):
        """What it defines is not used after it, since it may not have run."""
        self._line(head)
        outer = self._scope, self._counters, self._loops
        self._scope, self._counters = dict(self._scope), [*self._counters, *filter(None, [counter])]
        self._depth, self._loops = self._depth + 1, self._loops + is_loop
        yield
        self._scope, self._counters, self._loops = outer
        self._depth -= 1

    def _variable(self, kind, *, rebound=False):
        own = [name for name, each in self._scope.items() if each == kind]
        pool = own * 3 + _OUTSIDE[kind]
        return self._rng.choice([x for x in pool if not (rebound and x in _FIXED)] or [None])

    def _filled(self, template, depth):
        writer = self

        class Holes(dict):
            def __missing__(self, kind):
                return writer._expression(kind, depth)

        return template.format_map(Holes())

    def _expression(self, kind, depth=2):
        rng = self._rng
        if kind == "small":
            return str(rng.randint(2, 4))
        if kind == "bit":
            return str(rng.randint(0, 1))
        if kind == "index":
            options = [str(rng.randint(-2, 5)), f"{self._expression('int', depth - 1)} % 6"]
            return rng.choice(options + [f"{each} % 6" for each in self._counters] * 2)
        if kind == "any_vector":
            return self._expression("vector", 1)
        if depth > 0 and rng.random() < (
            0.9 if kind == "bool" else 0.4 if kind == "vector" else 0.65
        ):
            return self._filled(rng.choice(_EXPRESSIONS[kind]), depth - 1)
        if kind == "bool" and rng.random() < 0.7:
            return self._filled("({float} > {float})", 0)
        if kind == "int" and self._counters and rng.random() < 0.4:
            return rng.choice(self._counters)
        if kind in ("int", "float") and rng.random() < 0.2:
            return str(rng.randint(0, 4) if kind == "int" else rng.randint(0, 12) / 4)
        return self._variable(kind)

    def _bounded(self, kind):
        return self._expression(kind) + ("" if kind == "bool" else " % 16")

    def _kind(self):
        return self._rng.choice(["float", "float", "int", "vector", "bool"])

    def _statements(self, most):
        for _ in range(self._rng.randint(1, most)):
            shares = {x: n for x, n in _SHARES.items() if self._depth < 4 or x not in _NESTED}
            getattr(self, "_" + self._rng.choices(list(shares), list(shares.values()))[0])()

    def _define(self, kind=None):
        kind = kind or self._kind()
        self._line(f"{(name := self._name(kind[0]))} = {self._bounded(kind)}")
        self._scope[name] = kind

    def _assign(self):
        if (target := self._variable(kind := self._kind(), rebound=True)) is None:
            return self._define(kind)
        return self._line(f"{target} = {self._bounded(kind)}")

    def _update(self):
        kind = self._rng.choice(["float", "int", "vector"])
        operand = self._expression(
            "float" if kind == "vector" and self._rng.random() < 0.5 else kind
        )
        self._line(f"{self._variable(kind, rebound=True)} {self._rng.choice('+-')}= {operand} % 4")

    def _write(self):
        template = self._rng.choice(_WRITES)
        self._line(self._filled(template.replace("{vector}", self._variable("vector"), 1), 1))

    def _swap(self):
        kind = self._rng.choice(["float", "int", "vector", "element"])
        if kind == "element":
            vector = self._variable("vector")
            a, b = (f"{vector}[{self._expression('index', 0)}]" for _ in "ab")
        else:
            a, b = (self._variable(kind, rebound=True) for _ in "ab")
        self._line(f"{a}, {b} = {b}, {a}")

    def _alias(self):
        self._line(f"{(name := self._name('view'))} = {self._filled(self._rng.choice(_VIEWS), 0)}")
        self._scope[name] = "vector"

    def _call(self):
        if not self._helpers:
            return self._write()
        name, gives = self._rng.choice(self._helpers)
        arguments = self._filled("{vector}, {vector}, m, k, {float}, {int}", 1)
        self._line(f"{(result := self._name('got'))} = {name}({arguments})")
        self._scope[result] = gives
        return None

    def _branch(self):
        rng = self._rng
        heads = ["if", *["elif"] * (rng.random() < 0.2)]
        for head in [f"{x} {self._expression('bool')}:" for x in heads] + ["else:"] * rng.randint(
            0, 1
        ):
            with self._block(head):
                self._statements(2)

    def _loop_head(self):
        rng, counter = self._rng, self._name("i")
        count = rng.choice(["3", "n", "40", 'config["steps"]', self._filled("{int} % 7", 1)])
        heads = [f"range({count})"] * 3 + [f"range(1, {count}, 2)", f"reversed(range({count}))"]
        return counter, f"for {counter} in {rng.choice(heads)}:"

    def _loop(self):
        rng, style = self._rng, self._rng.choice(["range"] * 5 + ["while", "items", "endless"])
        counter, head = self._loop_head()
        if style == "while":
            self._line(f"{counter} = 0")
            head = (
                f"while {counter} < {rng.choice(['5', 'n', '30'])} and {self._expression('bool')}:"
            )
        elif style == "endless":
            self._line(f"{counter} = 0")
            head = "while True:"
        elif style == "items":
            item = self._name("item")
            head = f"for {counter}, {item} in enumerate({self._expression('vector', 1)}):"
        with self._block(head, is_loop=True, counter=counter):
            if style in ("while", "endless"):
                self._line(f"{counter} += 1")
            if style == "endless":
                with self._block(f"if {counter} > 12 or {self._expression('bool')}:"):
                    self._line("break")
            if style == "items":
                self._scope[item] = "float"
            self._statements(3)
        if rng.random() < 0.1:
            with self._block("else:"):
                self._statements(1)

    def _collect(self):
        rng, kind = self._rng, self._rng.choice(["float", "vector"])
        first = "np.float64(0)" if kind == "float" else "np.zeros(6)"
        self._line(f"{(rows := self._name('rows'))} = [{first}]")
        counter, head = self._loop_head()
        with self._block(head, is_loop=True, counter=counter):
            self._statements(2)
            self._line(f"{rows}.append({self._bounded(kind)})")
        joined = f"np.{rng.choice(['array', 'stack'])}({rows}).sum(axis=0) % 16"
        self._line(f"{(name := self._name('total'))} = {joined}")
        self._scope[name] = kind

    def _leave(self):
        way = self._rng.choice(["break", "continue"] * 2 * bool(self._loops) + ["return"])
        with self._block(f"if {self._expression('bool')}:"):
            self._return() if way == "return" else self._line(way)

    def _return(self):
        self._line(f"return {', '.join(map(self._bounded, self._gives))}")

    def _record(self):
        self._line(f"history.append({self._bounded('float')})")

    def _check(self):
        value = self._expression("int")
        if self._rng.random() < 0.5:
            return self._line(f'assert {value} % 5 != 3, "unlucky"')
        with self._block(f"if 6 // ({value} % 7 - 3) == 3:"):
            return self._line('raise KeyError("out of luck")')

    def function(self, name, gives, most):
        self._scope, self._gives = dict(_PARAMETERS), gives
        self.lines.append("")
        with self._block(f"def {name}({', '.join(_PARAMETERS)}):"):
            self._line("global calls")
            self._line("nonlocal level")
            self._line('pair, own = [t, 1.0], {"total": 0.0}')
            self._define()
            self._statements(most)
            self._statements(most)
            self._return()
        self._helpers.append((name, gives[0]))


def random_module(seed):
    """Its source. `make()` gives `main`, and functions that read and set what that closes over."""
    rng = random.Random(seed)
    writer = _Writer(rng)
    for at in range(rng.choice([0, 1, 1, 2])):
        writer.function(f"helper{at}", [rng.choice(["float", "int", "vector"])], most=2)
    writer.function("main", rng.choices(["float", "int", "vector", "bool"], k=3), most=3)
    return "\n".join([_STATE.rstrip(), *writer.lines, "", "    return main, peek, poke", ""])
