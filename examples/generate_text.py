"""Answer a question with SmolLM2-135M-Instruct, written as plain NumPy under `yard.jit`.

    pip install ".[examples]"
    python examples/generate_text.py "Why is the sky blue?"

The first run downloads the model (270 MB) from Hugging Face. With no --url, it starts a server.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np

import opyard

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = (
    "<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n"
    "<|im_start|>assistant\n"
)


class Llama:
    """It runs as it is on NumPy's arrays too. It computes in float32, from bfloat16 weights."""

    def __init__(self, config, weights):
        self.weights = weights
        self.layers, self.stop = config["num_hidden_layers"], config["eos_token_id"]
        self.heads, self.groups = config["num_attention_heads"], config["num_key_value_heads"]
        self.width, self.epsilon = config["hidden_size"] // self.heads, config["rms_norm_eps"]
        halves = np.arange(0, self.width, 2, dtype=np.float32) / self.width
        self.frequencies = 1 / config["rope_theta"] ** halves

    def new_cache(self, length):
        """Room for each layer's keys and values."""
        return np.zeros((self.layers, 2, self.groups, length, self.width), np.float32)

    def dense(self, x, name):
        return x @ self.weights[f"model.{name}.weight"].T

    def norm(self, x, name):
        scale = 1 / np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.epsilon)
        return x * scale * self.weights[f"model.{name}.weight"]

    def rotated(self, x, positions):
        angles = positions[:, None].astype(np.float32) * self.frequencies
        cos, sin = np.cos(angles), np.sin(angles)
        a, b = np.split(x, 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def attend(self, x, name, keys, values, start):
        """The heads of a group share their keys and values."""
        length, end = len(x), start + len(x)
        positions = start + np.arange(length)
        q, k, v = (
            self.dense(x, f"{name}.{part}_proj").reshape(length, -1, self.width).transpose(1, 0, 2)
            for part in "qkv"
        )
        keys[:, start:end], values[:, start:end] = self.rotated(k, positions), v
        q = self.rotated(q, positions).reshape(self.groups, -1, length, self.width)
        scores = q @ keys[:, None, :end].mT / math.sqrt(self.width)
        scores = np.where(np.arange(end) <= positions[:, None], scores, -np.inf)
        attention = np.exp(scores - scores.max(axis=-1, keepdims=True))
        attention = attention / attention.sum(axis=-1, keepdims=True)
        heads = (attention @ values[:, None, :end]).reshape(self.heads, length, self.width)
        return self.dense(heads.transpose(1, 0, 2).reshape(length, -1), f"{name}.o_proj")

    def feed_forward(self, x, name):
        gate, up = self.dense(x, f"{name}.gate_proj"), self.dense(x, f"{name}.up_proj")
        return self.dense(gate / (1 + np.exp(-gate)) * up, f"{name}.down_proj")

    def logits(self, cache, tokens, start):
        """Of the token after `tokens`, which join the `start` that the cache has seen."""
        x = self.weights["model.embed_tokens.weight"][tokens].astype(np.float32)
        for number in range(self.layers):
            layer, (keys, values) = f"layers.{number}", cache[number]
            normed = self.norm(x, f"{layer}.input_layernorm")
            x = x + self.attend(normed, f"{layer}.self_attn", keys, values, start)
            normed = self.norm(x, f"{layer}.post_attention_layernorm")
            x = x + self.feed_forward(normed, f"{layer}.mlp")
        return self.dense(self.norm(x[-1], "norm"), "embed_tokens")

    def next_token(self, cache, tokens, start):
        return self.logits(cache, tokens, start).argmax()

    def generate(self, prompt, most):
        """Up to `most` tokens, each the likeliest after those before it."""
        cache, answer = self.new_cache(len(prompt) + most), []
        token = self.next_token(cache, prompt, 0)
        for position in range(len(prompt), len(prompt) + most):
            if token == self.stop:
                break
            answer.append(token)
            token = self.next_token(cache, np.array([token]), position)
        return np.array(answer, np.int64)


class Streamer:
    """As `Llama.generate`, in one call for each token. The cache stays on the server."""

    def __init__(self, yard, model):
        self.stop = model.stop
        self.new_cache = yard.jit(model.new_cache, out="resident")
        self.next_token = yard.jit(model.next_token, out="numpy")

    def generate(self, prompt, most):
        cache, tokens, start = self.new_cache(len(prompt) + most), prompt, 0
        for _ in range(most):
            token = self.next_token(cache, tokens, start)
            if token == self.stop:
                return
            yield int(token)
            tokens, start = np.array([token]), start + len(tokens)


def download(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(MODEL, name)


def load_weights():
    """The configuration, and the weights."""
    import ml_dtypes  # noqa: F401 - it teaches NumPy the name bfloat16
    from safetensors.numpy import load_file

    config = json.loads(Path(download("config.json")).read_text())
    return config, load_file(download("model.safetensors"))


def put_model(yard, config, weights):
    return Llama(config, {name: yard.put(array) for name, array in weights.items()})


def load_tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_file(download("tokenizer.json")).compile()


def main():
    parser = argparse.ArgumentParser(description="Answer a question with a small language model.")
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=200, help="the most to generate")
    parser.add_argument("--one-call", action="store_true", help="run the whole loop on the server")
    parser.add_argument("--url", help="a running server")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    tokenizer = load_tokenizer()
    prompt = np.array(tokenizer.encode(CHAT.format(args.question)).ids, np.int64)

    with opyard.connect(args.url) if args.url else opyard.local() as yard:
        model = put_model(yard, *load_weights())
        if args.one_call:
            answer = yard.jit(model.generate, out="numpy")(prompt, args.tokens)
            print(tokenizer.decode(answer.tolist()))
            return
        answer, shown = [], 0
        for token in Streamer(yard, model).generate(prompt, args.tokens):
            answer.append(token)
            text = tokenizer.decode(answer).rstrip("\ufffd")  # a character may take several tokens
            print(text[shown:], end="", flush=True)
            shown = len(text)
        print()


if __name__ == "__main__":
    main()
