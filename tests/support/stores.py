"""Looking inside a store, and a registry with some of everything."""

import contextlib
import io
import sys
from unittest import mock

import httpx
import numpy as np
import sqlalchemy as sa
from onnx import parser

import opyard
from opyard._cli.app import main
from opyard._core.dtypes import NAMES, as_dtype
from support import random_oracles
from support.models import model
from support.servers import server_thread

X = np.arange(6, dtype=np.float32).reshape(2, 3)
W = np.arange(12, dtype=np.float32).reshape(3, 4) / 8
ARRAYS = {f"team.{name}": (X - 2).astype("int8").astype(as_dtype(name)) for name in NAMES}
ARRAYS |= {"team.scalar": np.array(np.nan), "team.empty": np.empty((0, 3), np.int16)}
DOT = """#include <opyard.h>
int kernel(const Tensor *in, const Tensor *out, const Attrs *attrs, void *scratch) {
    const in0_t *a = in[0].data, *b = in[1].data;
    out0_t sum = 0;
    for (int64_t i = 0; i < in[0].size; i++) sum += a[i] * b[i];
    *(out0_t *)out[0].data = sum;
    return 0;
}
"""


@contextlib.contextmanager
def serving(data_dir, database, **settings):
    """A client of a server on this store."""
    with (
        server_thread(data_dir, database=database, **settings) as (url, _),
        opyard.connect(url, settings.get("token"), retry_seconds=0) as yard,
    ):
        yield yard


@contextlib.contextmanager
def connected(database):
    engine = sa.create_engine(database.replace("postgresql:", "postgresql+psycopg:"))
    try:
        with engine.begin() as connection:
            yield connection
    finally:
        engine.dispose()


def sql(database, statement):
    with connected(database) as connection:
        result = connection.exec_driver_sql(statement)
        return [tuple(row) for row in result] if result.returns_rows else None


def stored_bytes(database):
    return sql(database, "SELECT coalesce(sum(length(data)), 0) FROM opyard_chunks")[0][0]


def contents(database):
    """An SQLite file's bytes, or else every row of every table."""
    if database.startswith("sqlite:"):
        with open(sa.make_url(database).database, "rb") as file:
            return file.read()
    return rows(database)


def rows(database):
    with connected(database) as connection:
        return {
            name: sorted(map(tuple, connection.exec_driver_sql(f"SELECT * FROM {name}")), key=str)
            for name in sa.inspect(connection).get_table_names()
        }


def command(*arguments):
    """What the command line prints, run in this process. A failure raises SystemExit."""
    with (
        mock.patch.object(sys, "argv", ["opyard", *map(str, arguments)]),
        mock.patch.object(sys, "excepthook", sys.excepthook),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            main()
        except SystemExit as exit:
            if exit.code:
                raise
    return printed.getvalue()


def fill(yard):
    """The frozen stores were made by this, so `assert_is_filled` must go on fitting them."""
    yard.register_op("team.scale", lambda x: x * 2)
    yard.register_op("team.scale", lambda x: x * 3, replace=True)
    yard.register_op("team.scale", lambda x, *, by=4.0: x * by, replace=True)
    yard.register_op("team.layer", lambda x: yard.ops["team.scale"](x @ W)[..., :2], doc="Doc.")
    yard.rollback("team.scale", to=1)
    yard.remove_op("team.scale@2")
    yard.register_op("team.dot", signature="(n),(n)->()", inputs=["a", "b"])
    for name, array in ARRAYS.items():
        yard.put(array, name=name)


def assert_is_filled(yard):
    np.testing.assert_array_equal(yard.ops["team.scale"](X), X * 2)
    np.testing.assert_array_equal(yard.ops["team.scale@3"](X, by=5.0), X * 5)
    assert "team.scale@2" not in yard.ops
    np.testing.assert_array_equal(yard.ops["team.layer"](X), (X @ W)[:, :2] * 4)
    assert yard.ops["team.layer"].schema.doc == "Doc."
    assert yard.infer("team.dot", a=X, b=X) == opyard.Spec((2,), "float32")
    for name, array in ARRAYS.items():
        found = yard.get(name).numpy()
        assert (opyard.Spec.of(found), found.tobytes()) == (opyard.Spec.of(array), array.tobytes())


def add_kernels(yard):
    """After `fill`: two versions of one kernel, rolled back, and one that is disabled."""
    options = {"when": "dtype == 'float32'", "cases": [((X[0], X[1]), X[0] @ X[1])]}
    yard.register_kernel("team.dot", "plain", DOT, **options)
    yard.register_kernel("team.dot", "plain", f"{DOT}// second\n", replace=True, **options)
    yard.rollback("team.dot", kernel="plain")
    yard.register_kernel("team.dot", "off", DOT, priority=1000, **options)
    yard.disable_kernel("team.dot", "off")


def assert_has_kernels(yard):
    with yard.profile() as steps:
        assert yard.ops["team.dot"](X[1], X[1]) == 50
    assert [(step.kernel, step.kernel_version) for step in steps] == [("plain", 1)]
    assert yard.using(kernel="plain@2").ops["team.dot"](X[0], X[0]) == 5
    assert {k.name: k.available for k in yard.kernels("team.dot")} == {"plain": True, "off": False}


def add_model(yard):
    """It has a stored weight, a constant, a branch, and a name that is no identifier."""
    text = """(float[n, 3] "x.1", bool negate) => (float[n, 24] y) <float half = {0.5}> {
        product = MatMul("x.1", w)
        y = If(negate) <then_branch = t () => (a) { a = Neg(product) },
                        else_branch = e () => (b) { b = Mul(product, half) }>
    }"""
    yard.load_onnx(model(text, w=np.tile(W, 6)), "team.model")


def assert_has_model(yard):
    for negate, factor in ((True, -1), (False, 0.5)):
        y = yard.ops["team.model"](**{"x.1": X}, negate=negate)
        np.testing.assert_array_equal(y, X @ np.tile(W, 6) * factor, strict=True)


def add_forest(yard):
    """Its tree is stored as tables. It gives 10 if x[0] <= 1, else 20 if x[1] < 4, else 30."""
    text = """<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 3]> g (float[n, 3] x) => (y) {
        y = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0, 0, 0, 0, 0],
            nodes_nodeids = [0, 1, 2, 3, 4], nodes_featureids = [0, 0, 1, 0, 0],
            nodes_modes = ["BRANCH_LEQ", "LEAF", "BRANCH_LT", "LEAF", "LEAF"],
            nodes_values = [1.0, 0.0, 4.0, 0.0, 0.0], nodes_truenodeids = [1, 0, 3, 0, 0],
            nodes_falsenodeids = [2, 0, 4, 0, 0], target_treeids = [0, 0, 0],
            target_ids = [0, 0, 0], target_nodeids = [1, 3, 4],
            target_weights = [10.0, 20.0, 30.0]>(x)
    }"""
    yard.load_onnx(parser.parse_model(text), "team.forest")


def assert_has_forest(yard):
    rows = np.array([[1, 9, 0], [2, 3, 0], [2, 4, 0]], np.float32)
    assert yard.ops["team.forest"](rows).tolist() == [[10], [20], [30]]


def add_draws(yard):
    """An op whose definition has format 2."""
    draw = yard.ops.random_uniform
    yard.register_op("team.draws", lambda seed: (draw(seed, 3), draw(seed, 3)))


def assert_has_draws(yard):
    expected = [random_oracles.random_uniform(7, 3, stream=each) for each in (0, 2**62 + 1)]
    np.testing.assert_array_equal(yard.ops["team.draws"](np.int64(7)), expected)


def add_short_name(yard):
    """Its owner is removed, so only a store's history, or an export's `reserved`, has it."""
    yard.register_op("first.ranker", lambda x: x)
    yard.register_op("second.ranker", lambda x: -x)
    yard.remove_op("first.ranker")


def assert_has_short_name(yard, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    reply = httpx.get(f"{yard.url}/v2/models/ranker", headers=headers, trust_env=False)
    assert (reply.status_code, "short for first.ranker" in reply.text) == (404, True)
