"""Rank sentences against a query with all-MiniLM-L6-v2, written as plain NumPy under `yard.jit`.

    pip install ".[examples]"
    python examples/embed_text.py "How do I keep bread from going stale?"

The first run downloads the model (90 MB) from Hugging Face. With no --url, it starts a server.
"""

import argparse
import functools
import math
from pathlib import Path

import numpy as np
from scipy.special import erf

import opyard

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, EPSILON, MAX_TOKENS = 6, 12, 1e-12, 256
BATCH = 32

SENTENCES = [
    "Wrap the loaf in a cloth and store it at room temperature.",
    "The central bank left interest rates unchanged on Thursday.",
    "A kernel that reads each byte once can run at the speed of memory.",
    "Sourdough stays fresh longer than bread made with baker's yeast.",
    "Jupiter has more than ninety known moons.",
    "The night train to Vienna leaves from platform four.",
    "Prune apple trees in late winter, before the buds open.",
    "Our goalkeeper saved two penalties in the final.",
]


def encode(weights, ids, mask):
    """Unit-length embeddings of a batch of token ids. It runs as it is on NumPy's arrays too."""

    def dense(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        centred = x - x.mean(axis=-1, keepdims=True)
        scale = 1 / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + EPSILON)
        return centred * scale * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attend(x, name):
        q, k, v = (
            dense(x, f"{name}.{part}").reshape(batch, length, HEADS, -1).transpose(0, 2, 1, 3)
            for part in ("query", "key", "value")
        )
        scores = q @ k.mT / math.sqrt(width // HEADS) + padding
        attention = np.exp(scores - scores.max(axis=-1, keepdims=True))
        attention = attention / attention.sum(axis=-1, keepdims=True)
        return (attention @ v).transpose(0, 2, 1, 3).reshape(batch, length, width)

    def gelu(x):
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))

    words = weights["embeddings.word_embeddings.weight"]
    (batch, length), width = ids.shape, words.shape[1]
    present = mask.astype(np.float32)
    padding = (1 - present[:, None, None, :]) * -1e9

    x = words[ids] + weights["embeddings.token_type_embeddings.weight"][0]
    x = norm(x + weights["embeddings.position_embeddings.weight"][:length], "embeddings.LayerNorm")
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        attended = dense(attend(x, f"{layer}.attention.self"), f"{layer}.attention.output.dense")
        x = norm(x + attended, f"{layer}.attention.output.LayerNorm")
        hidden = gelu(dense(x, f"{layer}.intermediate.dense"))
        x = norm(x + dense(hidden, f"{layer}.output.dense"), f"{layer}.output.LayerNorm")

    pooled = (present[:, None, :] @ x)[:, 0] / present.sum(axis=-1, keepdims=True)
    return pooled / np.linalg.norm(pooled, axis=-1, keepdims=True)


def load_weights():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def load_encoder(yard):
    """`encode` on the server, with its weights resident: ids and mask in, embeddings out."""
    weights = {name: yard.put(array) for name, array in load_weights().items()}
    return yard.jit(functools.partial(encode, weights))


@functools.cache
def load_tokenizer():
    from huggingface_hub import hf_hub_download
    from tokenizers import Padding, Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.truncation = Truncation(MAX_TOKENS)
    tokenizer.padding = Padding()  # to the longest text of its batch
    return tokenizer.compile()


def tokenize(texts):
    encodings = load_tokenizer().encode_batch(texts)
    ids = np.array([each.ids for each in encodings], np.int64)
    return ids, np.array([each.attention_mask for each in encodings], np.int64)


def main():
    parser = argparse.ArgumentParser(description="Rank sentences by their likeness to a query.")
    parser.add_argument("query", nargs="?", default="How do I keep bread from going stale?")
    parser.add_argument("--sentences", type=Path, help="a text file, one sentence a line")
    parser.add_argument("--url", help="a running server")
    args = parser.parse_args()
    lines = args.sentences.read_text("utf-8-sig").splitlines() if args.sentences else SENTENCES
    texts = [args.query, *filter(None, map(str.strip, lines))]

    with opyard.connect(args.url) if args.url else opyard.local() as yard:
        encoder = load_encoder(yard)
        batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
        embeddings = np.concatenate([encoder(*tokenize(batch)) for batch in batches])

    likeness = embeddings[1:] @ embeddings[0]
    print(args.query)
    for index in np.argsort(-likeness):
        print(f"{likeness[index]:7.3f}  {texts[index + 1]}")


if __name__ == "__main__":
    main()
