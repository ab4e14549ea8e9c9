"""A jit function follows what it reads from outside, and the caller sees what it stores there."""

import collections
import copy
import functools
import itertools
import linecache
import random
import traceback
import types
import warnings

import numpy as np
import pandas
import pytest
import scipy.sparse
import scipy.stats

import opyard
from frontend.test_programs import assert_like
from support.traces import Traces

X = np.array([1.0, 2.0])
SCALE = 2.0


def helper(x):
    return x * SCALE


class Layer:
    calls = 0

    def __init__(self, w):
        self.w, self.training, self.total, self.seen = w, True, 0, []
        self.state = {"t": 0, "m": np.zeros(2), "sizes": [1, 2]}

    def forward(self, x):
        return x * self.w * (0.5 if self.training else 1) + sum(self.state["sizes"])

    def step(self, x):
        self.state["t"] += 1
        self.state["m"] *= 0.9
        self.state["m"] += x / self.state["t"]
        self.total = self.total + x
        self.w = self.w - 0.1 * self.state["m"]
        self.seen.append(float(x.sum()))
        if x[0] > 2:
            self.seen.append(x * 2)
        return self.forward(x)


def own(layer):
    return {
        name: np.asarray(x) if type(x) is opyard.Array else x for name, x in vars(layer).items()
    }


CHANGES = [
    lambda layer: setattr(layer, "w", layer.w + 3),
    lambda layer: setattr(layer, "training", not layer.training),
    lambda layer: layer.w.__imul__(2),
    lambda layer: layer.state["sizes"].append(5),
    lambda layer: layer.state["sizes"].__setitem__(0, layer.state["sizes"][0] + 1),
    lambda layer: setattr(layer, "state", {**layer.state, "sizes": [7]}),
]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_resident", [False, True])
def test_a_change_between_calls_is_seen(unfused, change, is_resident):
    ours, theirs = Layer(unfused.put(X) if is_resident else X.copy()), Layer(X.copy())
    forward = unfused.jit(ours.forward)
    for _ in range(4):
        assert_like(forward(X), theirs.forward(X))
        change(ours), change(theirs)


@pytest.mark.parametrize("is_resident", [False, True])
def test_stores_reach_the_caller_and_soon_need_no_trace(unfused, is_resident):
    ours, theirs = Layer(unfused.put(X) if is_resident else X.copy()), Layer(X.copy())
    traces, moment = Traces(), ours.state["m"]
    step = unfused.jit(lambda x: traces.note() or ours.step(x))
    for k in range(12):
        count = len(traces)
        assert_like(step(X * k / 3), theirs.step(X * k / 3))
        assert_like(own(ours), own(theirs))
        assert k < 6 or len(traces) == count
    assert ours.state["m"] is moment
    assert isinstance(ours.w, opyard.Array) == is_resident


def test_a_global_and_a_helper_may_be_rebound(unfused, monkeypatch):
    function = unfused.jit(lambda x: helper(x) + Layer.calls)
    assert function(X).tolist() == [2, 4]
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert function(X).tolist() == [3, 6]
    monkeypatch.setattr(Layer, "calls", 10)
    assert function(X).tolist() == [13, 16]
    monkeypatch.setitem(globals(), "helper", lambda x: -x)
    assert function(X).tolist() == [9, 8]


@pytest.mark.parametrize("is_resident", [False, True])
def test_a_captured_number_in_an_array_is_followed(unfused, is_resident):
    n = unfused.put(np.array(1)) if is_resident else np.array(1)
    download = opyard.Array.numpy if is_resident else np.copy
    function = unfused.jit(
        lambda x: (x * float(n), 1 if n else 0, x[:n], [5, 6, 7][n], x * download(n))
    )
    for value in (1, 0, 2):
        n[...] = value
        assert_like(function(X), (X * value, min(value, 1), X[:value], 5 + value, X * value))


def test_the_guards_do_not_grow_with_the_count_of_calls_in_a_function(unfused):
    def guards(count):
        jitted = unfused.jit(lambda x: [np.sum(helper(x), axis=0) for _ in [None] * count])
        found = jitted._prepared((X,), {})[0].graph.guards
        return len(found._places) + len(found._outlines)

    assert guards(30) == guards(1)


def test_a_named_array_is_got_on_each_call(unfused):
    function = unfused.jit(lambda x: x.sum() * unfused.get("outside.table"))
    for table in (np.ones(2), np.full(2, 5.0), np.arange(3)):
        unfused.put(table, name="outside.table", replace=True)
        assert_like(function(X), 3.0 * table)


def test_stores_to_arguments_reach_the_caller(unfused):
    def update(params, state, log, x):
        params["w"] = params["w"] - x
        state["t"] += 1
        state["new"] += x[0]
        log.append(type(state).__name__)
        params["layers"].reverse()

    ours = {"w": X.copy(), "layers": [X, -X]}, collections.defaultdict(int), []
    theirs, jitted = copy.deepcopy(ours), unfused.jit(update)
    for _ in range(4):
        jitted(*ours, X), update(*theirs, X)
        assert_like(ours, theirs)
    assert ours[0]["layers"][0] is X


@pytest.mark.parametrize("view", [itertools.chain, reversed, copy.copy, lambda x: [] + x])  # noqa: RUF005
def test_stores_reach_the_objects_in_an_argument(unfused, view):
    def push(layers, x):
        for layer in view(layers):
            layer.w += x
            layer.total += 1

    layers, jitted = [Layer(np.zeros(2)), Layer(np.ones(2))], unfused.jit(push)
    for _ in range(3):
        jitted(layers, X)
    assert [(x.w.tolist(), x.total) for x in layers] == [([3, 6], 3), ([4, 7], 3)]


def test_functions_and_objects_may_be_arguments(unfused):
    function = unfused.jit(lambda f, options, x: f(x) * options.rate)
    options = types.SimpleNamespace(rate=2)
    for f in (np.sin, helper, Layer(X).forward, lambda x: x if x[0] > 5 else -x):
        options.rate += 1
        assert_like(function(f, options, X), f(X) * options.rate)


class Settings(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


def test_other_holders_of_state_are_followed(unfused):
    def world():
        settings, chain = Settings(t=0), collections.ChainMap({"a": 1.0})
        matrix, order = scipy.sparse.csr_array(np.eye(2)), [0, 1, 2, 3]
        frame = pandas.DataFrame({"a": [1.0, 2.0]})
        layer, nested = Layer(X.copy()), {"a": {"w": X.copy()}}
        table = functools.cache(lambda: np.zeros(2))

        def function(x):
            settings.t += 1
            vars(layer).update(w=layer.w + x)
            layer.__dict__["total"] += 1
            for each in filter(None, sorted(dict(nested).values(), key=len)):
                each["w"] = each["w"] + layer.w * layer.total
            random.Random(1).shuffle(order)
            total = table()
            total += x * frame["a"].to_numpy()
            return total * chain["a"] + matrix.toarray() @ x + order[0] + settings.t + each["w"]

        def change():
            chain["a"] += 1
            matrix.data *= 2
            frame["a"] = frame["a"] + 1

        return function, change

    (ours, change_ours), (theirs, change_theirs) = world(), world()
    jitted = unfused.jit(ours)
    for _ in range(4):
        assert_like(jitted(X), theirs(X))
        change_ours(), change_theirs()


def test_a_float_argument_is_fixed_where_a_library_needs_it(unfused):
    def interval(x, level):
        return x * scipy.stats.norm.ppf(level)

    jitted = unfused.jit(interval)
    for level in (0.9, 0.95, np.float64(0.8), 0.9):
        assert_like(jitted(X, level), interval(X, level))


def test_what_would_be_drawn_only_once_is_fresh_or_refused(unfused):
    made = unfused.jit(lambda x: x + np.random.Generator(np.random.PCG64()).random())
    assert made(X)[0] != made(X)[0]
    steps = (n for n in range(9))
    for frozen in (scipy.stats.norm.rvs, steps.__next__):
        with pytest.raises(TypeError, match=r"test_outside.py:\d+: .*on each call"):
            unfused.jit(lambda x, frozen=frozen: x + frozen())(X)


def test_seeding_numpy_in_the_function_lasts(unfused):
    def seeded(x):
        np.random.seed(2)
        return x + np.random.rand(2)

    jitted, found = unfused.jit(seeded), []
    for function in (seeded, jitted, jitted):
        found.append([*function(X), np.random.rand()])
    assert found[0] == found[1] == found[2]


def test_a_failed_call_stores_nothing(unfused):
    layer, x = Layer(X.copy()), X.copy()

    @unfused.jit
    def checked(x):
        layer.step(x)
        x += 1
        assert x[0] < 2.5, f"x[0] is {x[0]:.1f}"

    checked(x)
    before = copy.deepcopy(vars(layer))
    with pytest.raises(AssertionError, match=r"x\[0\] is"):
        checked(x)
    assert_like((vars(layer), x), (before, X + 1))


def test_what_a_call_changes_must_be_reached_one_way(unfused):
    def shift(a, b):
        a += 1
        return b * 1

    x, state = np.zeros(3), {"n": 0}
    assert (unfused.jit(shift)(x, x).tolist(), x.tolist()) == ([1, 1, 1], [1, 1, 1])
    with pytest.raises(ValueError, match=r"test_outside\.py:\d+: .* another argument"):
        unfused.jit(shift)(x, x.view(np.int64))
    with pytest.raises(ValueError, match="another argument"):
        unfused.jit(lambda given: given.update(n=1) or state["n"])(state)
    assert (x.tolist(), state) == ([1, 1, 1], {"n": 0})


@pytest.mark.parametrize(
    "views",
    [
        lambda m: (m[1:], m[:-1]),
        lambda m: (m[2], m[::-1, 3]),
        lambda m: (m[::2, ::-2].T, m),
        lambda m: (m, m.ravel()[5:14:3]),
    ],
)
def test_numpy_arguments_that_overlap_see_each_others_writes(unfused, views):
    def function(a, b):
        a += 1
        b *= 2
        return a.sum(), b.sum() + captured.sum()

    outcomes = []
    for each in (function, unfused.jit(function)):
        captured = (m := np.arange(24.0).reshape(4, 6))[2:]
        outcomes.append([each(*views(m)), each(*views(m)), m])
    assert_like(*outcomes)


def test_a_large_captured_array_gets_a_hint(unfused):
    table = np.zeros(2**21 + 1)
    with pytest.warns(UserWarning, match="compares 16 MiB.*yard.put"):
        unfused.jit(lambda x: x + table[:2])(X)
    table.flags.writeable = False
    unfused.jit(lambda x: x + table[:2])(X)


GENERATOR = np.random.default_rng()
DRAWS = {
    "legacy": (lambda: np.random.randn(2), np.random.seed),
    "python": (lambda: random.random(), random.seed),
    "captured": (
        lambda: GENERATOR.normal(size=2),
        lambda n: setattr(GENERATOR.bit_generator, "state", np.random.PCG64(n).state),
    ),
}


@pytest.mark.parametrize(("draw", "seed"), DRAWS.values(), ids=DRAWS)
def test_random_numbers_are_fresh_and_a_seed_repeats_them(unfused, draw, seed):
    function, runs = unfused.jit(lambda x: [x + draw() for _ in range(10)]), []
    for _ in range(2):
        seed(7)
        runs.append(np.array([function(X) for _ in range(3)]))
    np.testing.assert_array_equal(*runs)
    assert len(np.unique(runs[0][..., 0])) == 30


def test_a_generator_that_the_function_seeds_keeps_numpys_numbers(unfused):
    def noisy(x):
        rng = np.random.default_rng(3)
        for _ in range(10):
            x = rng.permutation(x) + rng.normal(size=2)
        return x

    assert_like(unfused.jit(noisy)(X), noisy(X))
    unseeded = unfused.jit(lambda x: x + np.random.default_rng().random())
    assert unseeded(X)[0] != unseeded(X)[0]


SOURCE = """
def count(x):
    global calls
    calls += 1
    log.append(x * weights["w"])
    return x + calls

def absolute(x):
    return x if x[0] > 0 else -x
"""


def defined(filename):
    names = {"calls": 0, "log": [], "weights": {"w": np.ones(2)}, "__name__": "__main__"}
    exec(compile(SOURCE, filename, "exec"), names)
    return types.SimpleNamespace(**names), names


def test_with_no_source_straight_line_code_is_followed_too(unfused):
    module, names = defined("<stdin>")
    count = unfused.jit(module.count)
    for call in range(1, 5):
        module.weights["w"] += 1
        assert_like((count(X), module.log[-1]), (X + call, X * (call + 1)))
    assert (names["calls"], len(module.log)) == (4, 4)
    with pytest.raises(TypeError, match=r"<stdin>:9: .*unless Python has its source"):
        unfused.jit(module.absolute)(X)


def test_a_notebooks_cell_has_source(unfused, monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, SOURCE.splitlines(True), "<cell>"))
    assert unfused.jit(defined("<cell>")[0].absolute)(-X).tolist() == [1, 2]


def test_a_file_that_was_edited_is_not_believed(unfused, tmp_path):
    (path := tmp_path / "edited.py").write_text(SOURCE.replace("x + calls", "x - calls"))
    assert unfused.jit(defined(str(path))[0].count)(X).tolist() == [2, 3]


def test_nothing_is_said_of_a_path_that_may_not_be_taken(unfused, capsys):
    def checked(x):
        print("tracing", x.shape)
        if np.isnan(x).any():
            print("diverged")
            warnings.warn("diverged", stacklevel=1)
        return x

    unfused.jit(checked)(X)
    assert capsys.readouterr().out == "tracing (2,)\n"


def test_a_traceback_shows_the_users_functions(unfused):
    def inner(x):
        return {}["missing"]

    def outer(x):
        return inner(x)

    with pytest.raises(KeyError) as raised:
        unfused.jit(outer)(X)
    frames = [(x.name, x.line) for x in traceback.extract_tb(raised.tb) if x.filename == __file__]
    assert frames[1:] == [("outer", "return inner(x)"), ("inner", 'return {}["missing"]')]


def test_a_try_cannot_hide_an_error_of_data_or_a_refusal(unfused):
    def safe_ratio(x):
        try:
            return float(x[0]) / float(x[1])
        except ZeroDivisionError:
            return 0.0

    def swallowing(x):
        try:
            return x.numpy()
        except Exception:
            return x * 0

    for function, reason in ((safe_ratio, "would catch the Zero"), (swallowing, "no data yet")):
        with pytest.raises(TypeError, match=rf"test_outside.py:\d+: .*{reason}"):
            unfused.jit(function)(X)
