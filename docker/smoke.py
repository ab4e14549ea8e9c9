"""Query and call a running server: the one that OPYARD_URL and OPYARD_TOKEN name."""

import numpy as np

import opyard


def layer(x, w):
    h = x @ w
    return h / np.sqrt((h * h).mean(axis=-1, keepdims=True) + 1e-6)


def main() -> None:
    random = np.random.default_rng(0)
    x = random.standard_normal((64, 256), np.float32)
    w = random.standard_normal((256, 512), np.float32)
    with opyard.connect(timeout=120) as yard:
        assert yard.transport == "stream", "The upgrade to the stream failed."
        assert yard.has_kernel("softmax", x)
        assert yard.infer("matmul", x, w) == opyard.Spec((64, 512), "float32")
        print(f"{yard.url} has {len(list(yard.ops))} ops")

        np.testing.assert_array_equal(yard.ops.add(x, 1), x + 1)
        with yard.profile() as steps:
            result = yard.jit(layer)(x, yard.put(w))
        np.testing.assert_allclose(result.numpy(), layer(x.astype(np.float64), w), atol=1e-4)
        print(*steps, sep="\n")
        assert any(step.op == "fused" for step in steps), "Nothing was fused: is there a compiler?"

    with opyard.connect(timeout=120, transport="http") as yard:
        np.testing.assert_array_equal(yard.ops.sort(x, axis=-1), np.sort(x))
    print("The smoke test passed.")


if __name__ == "__main__":
    main()
