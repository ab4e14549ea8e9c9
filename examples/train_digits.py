"""Train a small network on scikit-learn's digits, on a server.

    pip install ".[examples]"
    python examples/train_digits.py [--url URL]

A step is one round trip. It sends the rows to use, and gets back the loss. The images, the weights
and their momentum stay on the server.
"""

import argparse
from collections.abc import Callable

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import opyard

BATCH = 64
RATE = 0.1
MOMENTUM = 0.9


def load_data() -> list[np.ndarray]:
    """Training images, test images, training labels and test labels."""
    images, labels = load_digits(return_X_y=True)
    scaled = (images / 16).astype(np.float32)
    return train_test_split(scaled, labels, test_size=0.25, random_state=0, stratify=labels)


def initial_weights(width: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        "w1": rng.standard_normal((64, width), np.float32) / 8,
        "b1": np.zeros(width, np.float32),
        "w2": rng.standard_normal((width, 10), np.float32) / width**0.5,
        "b2": np.zeros(10, np.float32),
    }


def scores(weights, images):
    hidden = np.maximum(images @ weights["w1"] + weights["b1"], 0)
    return hidden @ weights["w2"] + weights["b2"]


def make_step(yard: opyard.Client, weights, images, labels) -> Callable[[np.ndarray], np.ndarray]:
    """Gives a function that trains on some rows, updates `weights` in place, and gives the loss."""
    velocity = {name: np.zeros_like(each) for name, each in weights.items()}

    def loss(weights, images, labels):
        chances = yard.ops.log_softmax(scores(weights, images))
        return -np.take_along_axis(chances, labels[:, None], axis=1).mean()

    @yard.jit
    def step(rows):
        value, gradients = opyard.value_and_grad(loss)(weights, images[rows], labels[rows])
        for name, gradient in gradients.items():
            velocity[name] *= MOMENTUM
            velocity[name] += gradient
            weights[name] -= RATE * velocity[name]
        return value

    return step


def batches(count: int, epoch: int) -> np.ndarray:
    order = np.random.default_rng(epoch).permutation(count)
    return order[: count - count % BATCH].reshape(-1, BATCH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--url", help="a running server, in place of a private one")
    parser.add_argument("--width", type=int, default=128, help="of the hidden layer")
    parser.add_argument("--epochs", type=int, default=15)
    args = parser.parse_args()

    with opyard.connect(args.url) if args.url else opyard.local() as yard:
        images, test_images, labels, test_labels = map(yard.put, load_data())
        weights = {name: yard.put(each) for name, each in initial_weights(args.width).items()}
        step = make_step(yard, weights, images, labels)
        for epoch in range(args.epochs):
            before, losses = yard.traffic, [step(rows) for rows in batches(len(images), epoch)]
            trips = (yard.traffic.round_trips - before.round_trips) / len(losses)
            received = (yard.traffic.bytes_received - before.bytes_received) // len(losses)
            print(
                f"epoch {epoch + 1:2}: loss {np.mean(losses):.4f}; "
                f"a step took {trips:.3g} round trips, and received {received} bytes"
            )
        is_right = scores(weights, test_images).argmax(axis=1) == test_labels
        print(f"test accuracy on {images.device}: {float(is_right.mean()):.1%}")


if __name__ == "__main__":
    main()
