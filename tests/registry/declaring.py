"""Shorthands for the ops and kernels that these tests declare."""

import contextlib

import numpy as np

import opyard
from opyard import Spec
from opyard_service.ops import BUILTINS
from opyard_service.registry.declarations import Library, planner
from opyard_service.registry.launch import Launch
from opyard_service.registry.op import sample
from opyard_service.registry.registry import Registry
from support.servers import server_thread

X = np.array([[1, 2, 3], [4, 5, 6]], np.float32)


def vector_then_matrix(dtype):
    return [sample(Spec((3,), dtype)), sample(Spec((2, 3), dtype))]


def unary(library, name, **rules):
    """An op whose result has the spec of its input."""

    def same(x: Spec) -> Spec:
        return x

    return library.op(name, **{"sample_rule": vector_then_matrix, **rules})(same)


def marker(library, op, name, value, *, device="cpu", **options):
    """A kernel that fills its result with `value`, so that a result shows which kernel ran."""

    def build(site):
        return Launch(lambda *arrays: arrays[-1].fill(value))

    planner(library, op, device=device, name=name, **options)(build)


def mark_of(result):
    (value,) = np.unique(np.asarray(result))
    return value


def ops_of(plan):
    return [step.op for step in plan.steps]


def with_builtins(library: Library) -> Registry:
    return Registry(BUILTINS, library)


@contextlib.contextmanager
def serving(data_dir, library):
    with server_thread(data_dir, extra=library) as (url, _), opyard.connect(url) as yard:
        yield yard
