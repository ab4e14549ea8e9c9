"""A jit function in a class behaves as a plain method does, and has traces for each object."""

import asyncio
import copy
import dataclasses
import gc
import pickle
import weakref

import numpy as np
import pytest

import opyard
from support.traces import Traces

X = np.array([1.0, 2.0])


@pytest.fixture(params=["dict", "slots", "weak slots", "frozen"])
def layer_type(request, unfused):
    options = {
        "slots": "slots" in request.param,
        "weakref_slot": request.param == "weak slots",
        "frozen": request.param == "frozen",
    }

    @dataclasses.dataclass(**options)
    class Layer:
        w: np.ndarray
        traces: Traces = dataclasses.field(default_factory=Traces)

        @unfused.jit
        def apply(self, x):
            """Scale."""
            self.traces.note()
            return x * self.w

        @unfused.jit
        def __call__(self, x):
            self.traces.note()
            return self.apply(x) + 1

    return Layer


def test_a_method_is_traced_once_for_each_object(layer_type):
    layers = [layer_type(np.full(2, 3.0)) for _ in range(2)]
    for layer in layers * 3:
        assert (layer.apply(X).tolist(), layer(X).tolist()) == ([3, 6], [4, 7])
        gc.collect(1)
    assert [len(layer.traces) for layer in layers] == [3, 3]  # one call reaches both methods
    assert (layers[0].apply.__name__, layers[0].apply.__doc__) == ("apply", "Scale.")


def test_a_child_reaches_its_parents_method_on_every_call(layer_type, unfused):
    class Child(layer_type):
        def apply(self, x):
            return super().apply(x) + 10

    class NamesItsParent(layer_type):
        def apply(self, x):
            return layer_type.apply(self, x) + 10

    class Traced(layer_type):
        @unfused.jit
        def apply(self, x):
            return super().apply(x) + 10

    for kind in Child, NamesItsParent, Traced:
        child = kind(np.full(2, 3.0))
        assert super(kind, child).apply(X).tolist() == [3, 6]
        assert [child.apply(X).tolist() for _ in range(3)] == [[13, 16]] * 3


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_has_its_own_weights(layer_type, monkeypatch, copied):
    layer_type.__qualname__ = "Layer"
    monkeypatch.setitem(globals(), "Layer", layer_type)  # where pickle looks for it
    layer = layer_type(np.full(2, 3.0))
    layer.apply(X), layer(X)
    other = copied(layer)
    object.__setattr__(other, "w", np.full(2, 5.0))
    assert (other.apply(X).tolist(), other(X).tolist()) == ([5, 10], [6, 11])
    assert layer.apply(X).tolist() == [3, 6]


def test_a_deep_copy_binds_a_jitted_attribute_to_itself(unfused):
    class Layer:
        def __init__(self):
            self.w = unfused.put(np.full(2, 3.0))
            self.fast, self.negated = unfused.jit(self.apply), unfused.jit(lambda x: -x)

        def apply(self, x):
            return x * self.w

    layer = Layer()
    layer.fast(X)
    other = copy.deepcopy(layer)
    other.w += 2
    assert (layer.fast(X).tolist(), other.fast(X).tolist()) == ([3, 6], [5, 10])
    assert other.negated is layer.negated


def test_an_object_goes_with_its_traces_and_leaves_none_to_the_next(layer_type, unfused):
    weights = []
    for factor in range(20):
        layer = layer_type(unfused.put(np.full(2, factor)))
        weights.append(weakref.ref(layer.w._value))
        method = layer.apply
        del layer
        assert method(X).tolist() == [factor, 2 * factor]
        del method
    gc.collect(), gc.collect()
    assert not any(each() for each in weights)


def test_class_methods_and_static_methods_work_in_either_order(unfused):
    traces = Traces()

    def scaled(cls, x):
        traces.note()
        return x * cls.factor

    class Parent:
        factor = 2
        outer, inner = unfused.jit(classmethod(scaled)), classmethod(unfused.jit(scaled))
        static_outer = unfused.jit(staticmethod(lambda x: -x))
        static_inner = staticmethod(unfused.jit(lambda x: -x))

    class Child(Parent):
        factor = 3

    for owner in Parent, Child, Parent(), Child():
        assert owner.outer(X).tolist() == owner.inner(X).tolist() == list(X * owner.factor)
        assert owner.static_outer(X).tolist() == owner.static_inner(X).tolist() == [-1, -2]
    assert len(traces) == 4


def test_a_method_of_an_async_client_is_awaited(server):
    async def main():
        async with opyard.AsyncClient(server.url) as yard:

            class Layer:
                @yard.using(fuse=False).jit
                def apply(self, x):
                    return x * 2

            return await Layer().apply(X), await Layer.apply(Layer(), X)

    assert [each.tolist() for each in asyncio.run(main())] == [[2, 4]] * 2
