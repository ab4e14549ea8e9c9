"""Installed packages add to the registry, and a broken one costs only itself."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

import opyard
from support.models import load, model
from support.plugins import with_plugins
from support.servers import ServerProcess

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"
X = np.random.default_rng(0).random((3, 40)) + 0.5

HEAD = "from opyard_service.plugin import *\nlibrary = Library()\n"
MODULES = {
    "raises": "raise RuntimeError('no licence')",
    "exits": "raise SystemExit(3)",
    "mistyped": "library = 7",
    "clashes": HEAD + "@library.op('half.fine')\ndef a(x: Spec): ...\n"
    "@library.op('add')\ndef b(x: Spec): ...",
    # Its name sorts first, and it needs an op of the example.
    "a_user": HEAD + "@library.op('user.level', sample_rule=unary_samples, dtypes=FLOATS)\n"
    "def level(x: Spec): return x\n"
    "@library.expander(level)\ndef by_decibels(x): return xp['signal.decibels'](x * x)",
    "scaling": HEAD + "import numpy as np\n"
    "@library.op('scaling.by', dtypes=FLOATS, sample_rule=lambda t: [sample(Spec((), t), 2.0)],\n"
    "            promote=common_float)\n"
    "def by(x: Spec, factor: NoGrad): return x\n"
    "@library.expander(by, when='ndim <= 1')\ndef product(x, factor): return x * factor\n"
    "@by.reference\ndef whole(xp, x, factor, *, out): out[...] = x * factor\n"
    "elementwise('scaling.short', 'x1 + x2.', np.add, {}, library=library,\n"
    "            gradient=lambda g, *_: g)",
    "one_line": HEAD + "import numpy as np\n"
    "elementwise('tiny.twice', '2x.', np.positive, {'f': '2 * {0}'}, library=library,\n"
    "            reference=lambda xp, x: 2 * x)",
}


def check_the_example(yard):
    moving_sum, decibels = yard.ops["signal.moving_sum"], yard.ops["signal.decibels"]
    for window, op, kernel in (
        (3, "signal.moving_sum", "numpy"),
        (20, "signal.moving_sum", "by_convolution"),
        (1, "signal.same", "numpy"),
    ):
        with yard.profile() as steps:
            result = moving_sum(X, window=window)
        windows = np.lib.stride_tricks.sliding_window_view(X, window, axis=-1)
        np.testing.assert_allclose(result, windows.sum(axis=-1), 1e-12)
        assert [(step.op, step.kernel) for step in steps] == [(op, kernel)]
    np.testing.assert_allclose(decibels(X), 10 * np.log10(X), 1e-12)
    np.testing.assert_allclose(decibels(X, 1e-3), 10 * np.log10(X) + 30, 1e-12)
    with pytest.raises(ValueError, match="window of 41"):
        moving_sum(X, window=41)


@pytest.fixture(scope="module")
def crowded(data_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    for name, text in MODULES.items():
        (folder / f"{name}.py").write_text(text)
    entries = {name: f"{name}:library" for name in [*MODULES, "missing"]}
    environment = with_plugins(
        folder, {"PYTHONPATH": str(EXAMPLE)}, signal="opyard_signal:library", **entries
    )
    with ServerProcess(data_dir, env=environment) as server, opyard.connect(server.url) as yard:
        yield yard


def test_a_plugin_adds_ops_kernels_functions_expanders_and_adaptations(crowded):
    check_the_example(crowded)


def test_a_plugin_adds_an_op_type_to_models(crowded):
    proto = model("(float[n] x) => (float[n] y) { y = signal.Decibels<reference = 0.5>(x) }")
    proto.opset_import.add(domain="signal", version=1)
    np.testing.assert_allclose(load(crowded, proto)([5, 500]), [10, 30], rtol=1e-6)


def test_a_plugin_may_call_the_ops_of_one_that_loads_later(crowded):
    np.testing.assert_allclose(crowded.ops["user.level"](X), 20 * np.log10(X), 1e-9)


def test_an_elementwise_op_of_a_plugin_fuses_on_both_devices(crowded):
    def function(x):
        return crowded.ops["tiny.twice"](x) + 1

    for device in ("cpu", "cuda"):
        (step,) = crowded.using(device=device).jit(function).explain(X).steps
        assert step.ops == ["tiny.twice", "add"]
    np.testing.assert_array_equal(crowded.jit(function)(X), 2 * X + 1)


def gradients(yard, op, *inputs, **attributes):
    def total(inputs):
        return yard.ops[op](*inputs, **attributes).sum()

    return yard.using(fuse=False).jit(opyard.grad(total))(inputs)


def test_the_ops_of_a_plugin_have_gradients_by_their_rules_and_their_expanders(crowded):
    for window in (1, 3):
        windows_holding = np.convolve(np.ones(41 - window), np.ones(window))
        (found,) = gradients(crowded, "signal.moving_sum", X, window=window)
        np.testing.assert_array_equal(found, np.broadcast_to(windows_holding, X.shape))
    np.testing.assert_allclose(gradients(crowded, "signal.decibels", X)[0], 10 / np.log(10) / X)


def test_gradients_stop_at_an_input_that_is_declared_no_grad(crowded):
    assert [each.no_grad for each in crowded.ops["scaling.by"].schema.inputs] == [False, True]
    np.testing.assert_array_equal(gradients(crowded, "scaling.by", *X[:2]), [X[1], 0 * X[1]])


def test_a_gradient_is_not_taken_from_an_expander_or_a_rule_that_does_not_fit(crowded):
    with pytest.raises(opyard.Rejected, match=r"scaling\.by has no gradient rule"):
        gradients(crowded, "scaling.by", X, X)
    with pytest.raises(opyard.Rejected, match=r"scaling\.short must give one for each input"):
        gradients(crowded, "scaling.short", X, X)


def test_each_broken_plugin_is_reported_and_leaves_nothing(crowded):
    listed = httpx.get(f"{crowded.url}/v1/server", trust_env=False).json()["plugins"]
    errors = {each["name"]: each["error"] for each in listed if each["error"]}
    causes = {
        "raises": "no licence",
        "exits": "SystemExit",
        "mistyped": "not a Library",
        "clashes": "already registered",
        "missing": "No module named",
    }
    assert errors.keys() == causes.keys()
    assert all(causes[name] in error for name, error in errors.items())
    assert "half.fine" not in crowded.ops


def test_a_client_cannot_take_or_remove_the_name_of_a_plugin(crowded):
    with pytest.raises(opyard.AlreadyExists, match="plugin"):
        crowded.register_op("signal.decibels", lambda x: x, replace=True)
    with pytest.raises(opyard.Rejected, match="built in"):
        crowded.remove_op("signal.decibels")


@pytest.mark.slow
def test_a_kernel_whose_op_no_plugin_brings_is_reported_at_the_start(data_dir, tmp_path, capfd):
    kernels = "".join(f"@library.kernel({op!r})\ndef early(x, *, out): ...\n" for op in "xy")
    (tmp_path / "first.py").write_text(HEAD + kernels)
    (tmp_path / "second.py").write_text(HEAD + "@library.op()\ndef x(x: Spec): return x")
    environment = with_plugins(tmp_path, os.environ, a="first:library", b="second:library")
    with ServerProcess(data_dir, env=environment):
        orphans = re.findall(r"kernel early of (\w),.* does not exist", capfd.readouterr().err)
    assert orphans == ["y"]


@pytest.mark.heavy
def test_the_example_works_once_pip_has_installed_it(data_dir, tmp_path, capfd):
    install = [sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path, EXAMPLE]
    subprocess.run(install, check=True)
    environment = with_plugins(tmp_path, broken="nowhere:library")
    with ServerProcess(data_dir, env=environment) as server, opyard.connect(server.url) as yard:
        check_the_example(yard)
    assert "The plugin broken is broken, and was left out." in capfd.readouterr().err
