"""The training step of examples/train_digits.py, beside PyTorch's eager mode in this process."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

import opyard
from benchmarks.method import Bench, Peer, speed_at_least
from examples import train_digits as digits

WIDTH = 1024
_EPOCHS_COMPARED = 3


def _torch_step(images: np.ndarray, labels: np.ndarray, threads: int) -> Callable[..., float]:
    import torch

    torch.set_num_threads(threads)
    x, y = torch.from_numpy(images), torch.from_numpy(labels)
    start = digits.initial_weights(WIDTH).values()
    w1, b1, w2, b2 = weights = [torch.tensor(each, requires_grad=True) for each in start]
    optimizer = torch.optim.SGD(weights, lr=digits.RATE, momentum=digits.MOMENTUM)

    def step(rows: np.ndarray) -> float:
        chosen = torch.from_numpy(rows)
        hidden = torch.addmm(b1, x[chosen], w1).relu()
        loss = torch.nn.functional.cross_entropy(torch.addmm(b2, hidden, w2), y[chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def run(bench: Bench) -> None:
    if not bench.has("torch", "PyTorch eager, for the training step"):
        return
    images, _, labels, _ = digits.load_data()
    with bench.server() as (url, _), opyard.connect(url) as yard:
        weights = {name: yard.put(each) for name, each in digits.initial_weights(WIDTH).items()}
        ours = digits.make_step(yard, weights, yard.put(images), yard.put(labels))
        theirs = _torch_step(images, labels, bench.meter.threads)
        order = np.concatenate([digits.batches(len(images), n) for n in range(_EPOCHS_COMPARED)])
        gap = max(abs(ours(rows) - theirs(rows)) for rows in order)
        name = f"training: largest gap to PyTorch's loss, over {len(order)} steps"
        bench.record(name, float(gap), "", most=1e-3)
        bench.compare(
            f"training step, {digits.BATCH} digits, width {WIDTH:,}",
            _in_turn(ours, order),
            Peer("PyTorch eager", _in_turn(theirs, order), speed_at_least(1)),
            check=partial(np.testing.assert_allclose, rtol=0, atol=1e-3),
        )


def _in_turn(step: Callable[..., float], order: np.ndarray) -> Callable[[], float]:
    """Each call takes the next batch, as training does."""
    return map(step, itertools.cycle(order)).__next__
