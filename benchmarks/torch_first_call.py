"""Print the seconds and the result of MiniLM's first call under torch.compile, as JSON.

    python -m benchmarks.torch_first_call THREADS

Imports and loading the weights are not timed, as a server's start is not.
"""

import json
import sys
import time

import torch

from benchmarks import torch_peer
from benchmarks.encoder import SHAPES, tokens
from examples.embed_text import load_weights

if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]))
    encoder = torch_peer.encoder(load_weights(), "cpu", compiles=True)
    start = time.perf_counter()
    result = encoder(*tokens(*SHAPES[0]))
    print(json.dumps([time.perf_counter() - start, result.tolist()]))
