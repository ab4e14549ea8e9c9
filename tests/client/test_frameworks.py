"""PyTorch's and JAX's tensors, wherever a NumPy array may go."""

import importlib
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from support.traces import Traces

X = np.arange(6, dtype=np.float32).reshape(2, 3)

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def torch():
    return importlib.import_module("torch")


@pytest.fixture(scope="module")
def jax():
    jax = importlib.import_module("jax")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    return jax


@pytest.fixture(scope="module", params=[pytest.param("torch", marks=pytest.mark.torch), "jax"])
def library(request):
    module = request.getfixturevalue(request.param)
    module = module if request.param == "torch" else module.numpy

    def tensor(array, dtype=None):
        return module.asarray(array, dtype=dtype and getattr(module, dtype))

    return SimpleNamespace(tensor=tensor, from_dlpack=module.from_dlpack)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int32", "float16", "bfloat16", "float32", "complex64"]
)
def test_a_tensor_goes_there_and_back_with_its_dtype(any_yard, library, dtype):
    tensor = library.tensor(X, dtype)
    expected = X.astype(getattr(ml_dtypes, dtype, dtype))
    assert_array_equal(any_yard.ops.permute_dims(tensor, (1, 0)), expected.T, strict=True)
    back = library.from_dlpack(any_yard.put(tensor))
    assert (back.dtype, back.tolist()) == (tensor.dtype, tensor.tolist())


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1, 1:], lambda x: x[1, 2], lambda x: x[:0]]
)
def test_a_view_is_read_by_its_strides(yard, library, view):
    assert_array_equal(yard.put(view(library.tensor(X))).numpy(), view(X), strict=True)


def test_a_tensor_is_an_operand_an_index_and_a_value(unfused, library):
    tensor, resident = library.tensor(X, "bfloat16"), unfused.put(X)
    assert (resident + tensor).tolist() == (tensor + resident).tolist() == (2 * X).tolist()
    assert np.maximum(resident, tensor).tolist() == X.tolist()
    assert np.concatenate([resident, tensor]).tolist() == 2 * X.tolist()
    assert unfused.ops.concat([tensor, tensor]).tolist() == 2 * X.tolist()
    assert unfused.xp.asarray(tensor).dtype == unfused.xp.from_dlpack(tensor).dtype == "bfloat16"
    assert unfused.infer("exp", tensor) == opyard.Spec((2, 3), "bfloat16")
    assert resident[library.tensor(np.array([1]))].tolist() == X[[1]].tolist()
    assert resident[library.tensor(X > 3)].tolist() == [4, 5]
    resident[0] = tensor[1]
    assert resident.tolist() == X[[1, 1]].tolist()


def test_a_jit_function_takes_captures_and_differentiates_tensors(unfused, library):
    tensor, traces = library.tensor(X), Traces()

    @unfused.jit
    def scaled(params):
        traces.note()
        return params["w"] * tensor

    for w in (tensor, X, library.tensor(X + 1)):
        assert_array_equal(scaled({"w": w}), np.asarray(w) * X, strict=True)
    assert len(traces) == 1
    slope = unfused.jit(opyard.grad(lambda w: (w * w).sum()))
    assert_array_equal(slope(tensor), 2 * X, strict=True)


def test_a_registered_body_may_have_a_tensor_as_its_weight(yard, library):
    op = yard.register_op("frameworks.shift", lambda x, by=library.tensor(X): x + by)  # noqa: B008
    assert_array_equal(op(X), 2 * X)
    yard.remove_op("frameworks.shift")


@pytest.mark.torch
def test_pytorchs_lazy_conjugates_and_negations_are_applied(yard, torch):
    z = torch.tensor([1 + 2j, 3 - 4j]).conj()
    assert z.is_conj() and z.imag.is_neg()
    assert yard.put(z).tolist() == [1 - 2j, 3 + 4j]
    assert yard.put(z.imag).tolist() == [-2, 4]


@pytest.mark.torch
def test_a_pytorch_tensor_that_cannot_be_sent_says_why(yard, torch):
    causes = {
        "detach": torch.ones(2, requires_grad=True),
        "meta": torch.ones(2, device="meta"),
        "layout": torch.ones(2).to_sparse(),
        "dtype": torch.ones(2, dtype=torch.float8_e5m2),
    }
    for cause, tensor in causes.items():
        with pytest.raises(opyard.InvalidCall, match=f"Tensor cannot be sent.*{cause}"):
            yard.ops.exp(tensor)


def test_a_jax_array_may_be_sharded(yard, jax):
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    sharded = jax.device_put(X, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
    assert len(sharded.addressable_shards) == 2
    assert_array_equal(yard.ops.negative(sharded), -X, strict=True)
