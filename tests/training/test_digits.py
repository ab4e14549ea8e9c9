"""examples/train_digits.py."""

import re
import subprocess
import sys

import numpy as np
import pytest
from scipy import special

from examples import train_digits as digits

pytestmark = pytest.mark.heavy


def step_by_hand(weights, velocity, x, y):
    """The textbook's backward pass, in float64."""
    hidden = np.maximum(x @ weights["w1"] + weights["b1"], 0)
    chances = special.softmax(hidden @ weights["w2"] + weights["b2"], axis=1)
    outer = (chances - np.eye(10)[y]) / len(y)
    inner = outer @ weights["w2"].T * (hidden > 0)
    gradients = {"w1": x.T @ inner, "b1": inner.sum(0), "w2": hidden.T @ outer, "b2": outer.sum(0)}
    for name, gradient in gradients.items():
        velocity[name] = digits.MOMENTUM * velocity[name] + gradient
        weights[name] = weights[name] - digits.RATE * velocity[name]
    return -np.log(chances[range(len(y)), y]).mean()


def test_the_loss_follows_that_of_a_backward_pass_by_hand(yard):
    images, _, labels, _ = digits.load_data()
    start = digits.initial_weights(128)
    weights = {name: yard.put(each) for name, each in start.items()}
    step = digits.make_step(yard, weights, yard.put(images), yard.put(labels))
    state = {name: each.astype(float) for name, each in start.items()}, dict.fromkeys(start, 0)
    for rows in digits.batches(len(images), 0):
        expected = step_by_hand(*state, images[rows], labels[rows])
        assert step(rows) == pytest.approx(expected, abs=1e-5)
    np.testing.assert_allclose(weights["w1"], state[0]["w1"], rtol=0, atol=1e-5)


def test_the_script_passes_95_percent_with_one_small_round_trip_a_step(server):
    command = [sys.executable, digits.__file__, "--url", server.url]
    *_, last_epoch, accuracy = subprocess.check_output(command, text=True).splitlines()
    assert int(re.search(r"took 1 round trips, and received (\d+) bytes", last_epoch)[1]) < 200
    assert float(re.search(r"([\d.]+)%", accuracy)[1]) > 95
