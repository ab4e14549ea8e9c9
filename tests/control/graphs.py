"""Graphs as they go over the wire: writing them, running them on a server, and in NumPy."""

import itertools

import numpy as np

from server.doors import array_of, tensor

_CONTROL = ("while_loop", "cond", "scan")


class Nodes:
    """`nodes.add(x, 1)` appends a call, and gives a reference to its result."""

    def __init__(self, prefix="n"):
        self.nodes, self._prefix = [], prefix

    def call(self, op, *args, **kwargs):
        name = f"{self._prefix}{len(self.nodes)}"
        self.nodes.append({"name": name, "op": op, "args": list(args), "kwargs": kwargs})
        return {"ref": f"{name}/out"}

    def __getattr__(self, op):
        """The result of a loop or a branch is an iterator of references."""

        def call(*args, **kwargs):
            result = self.call(op, *args, **kwargs)
            numbered = ({"ref": f"{result['ref']}_{at}"} for at in itertools.count())
            return numbered if op in (*_CONTROL, "gradient", "nonzero") else result

        return call

    def giving(self, *results):
        for each in results:
            self.output(each)
        return {"nodes": self.nodes}


def graph(function, prefix="n"):
    """Of `function(nodes, *inputs)`, which gives a reference or a list of them."""
    nodes = Nodes(prefix)
    results = function(nodes, *(nodes.input() for _ in range(function.__code__.co_argcount - 1)))
    return nodes.giving(*([results] if isinstance(results, dict) else results))


def region(function):
    return {"graph": graph(function)}


def second(results):
    return next(itertools.islice(results, 1, None))


def written(x):
    is_array = isinstance(x, np.ndarray | np.generic)
    return tensor(x.dtype.name, x.ravel().tolist(), x.shape) if is_array else x


class Uploaded:
    """Calling it gives the graph's results."""

    def __init__(self, door, document, **fields):
        self._door = door
        self.path = f"/v1/graphs/{door('POST /v1/graphs', **document, **fields)['id']}"

    def ask(self, action, *args, **options):
        args = args if hasattr(self._door, "socket") else map(written, args)
        return self._door(f"POST {self.path}/{action}", args=list(args), options=options)

    def __call__(self, *args, **options):
        return list(map(array_of, self.ask("run", *args, **options)["outputs"]))


def in_numpy(document, *args):
    """The graph's results, from Python's own loops and branches."""
    values, inputs, results = {}, iter(args), []

    def known(given):
        match given:
            case {"ref": name}:
                return values[name]
            case {"graph": inner}:
                return lambda *operands: in_numpy(inner, *operands)
        return list(map(known, given)) if isinstance(given, list) else given

    for node in document["nodes"]:
        name, op, given = node["name"], node["op"], known(node["args"])
        if op == "output":
            results += given
            continue
        kwargs = {key: known(each) for key, each in node["kwargs"].items()}
        made = next(inputs) if op == "input" else _function(op)(*given, **kwargs)
        if isinstance(made, list | tuple):
            values |= {f"{name}/out_{at}": each for at, each in enumerate(made)}
        else:
            values[f"{name}/out"] = made
    return results


def _function(op):
    return _OWN.get(op) or getattr(np, op)


def _while_loop(operands, condition, body, carried):
    state, shared = operands[:carried], operands[carried:]
    while condition(*state, *shared)[0]:
        state = body(*state, *shared)
    return state


def _cond(operands, if_true, if_false):
    return (if_true if operands[0] else if_false)(*operands[1:])


def _scan(operands, body, carried, scanned=0, length=None, reverse=False):
    state, xs = operands[:carried], operands[carried : carried + scanned]
    shared = operands[carried + scanned :]
    length = len(xs[0]) if xs else length
    examples = body(*state, *(np.zeros(x.shape[1:], x.dtype) for x in xs), *shared)[carried:]
    stacks = [np.empty((length, *np.shape(each)), each.dtype) for each in examples]
    for at in range(length)[:: -1 if reverse else 1]:
        results = body(*state, *(x[at] for x in xs), *shared)
        state = results[:carried]
        for stack, row in zip(stacks, results[carried:], strict=True):
            stack[at] = row
    return [*state, *stacks]


def _key(items):
    return tuple(slice(*each) if isinstance(each, list) else each for each in items)


def _update_slice(x, values, key):
    updated = np.array(x)
    updated[_key(key)] = values
    return updated


_OWN = {
    "while_loop": _while_loop,
    "cond": _cond,
    "scan": _scan,
    "slice": lambda x, key: x[_key(key)],
    "update_slice": _update_slice,
    "length": lambda x, axis=0: x.shape[axis],
    "astype": lambda x, dtype: np.asarray(x, dtype),
}
