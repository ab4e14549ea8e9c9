"""Run the node cases of the installed onnx package through a real server.

    python -m benchmarks.conformance -k conv   # those whose names match, and why any did not pass
    python -m benchmarks.conformance --write   # all of them, and rewrite the counts in the docs

The stock runner counts a refusal as a pass, so this counts for itself.
"""

import argparse
import collections
import contextlib
import copy
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import opyard
from opyard import onnx_backend
from opyard._core.onnx import dtype_of

PASSED, REFUSED, WRONG = "passed", "refused", "wrong"
PAGE = Path(__file__).parents[1] / "docs" / "reference" / "onnx-conformance.md"
_DRAWS, _STANDARD_ERRORS = 20_000, 6
_REFUSALS = (opyard.Rejected, opyard.InvalidCall, opyard.NoKernel)


class Outcome(NamedTuple):
    name: str
    is_eligible: bool
    verdict: str
    detail: str = ""


def node_cases() -> list:
    with warnings.catch_warnings(action="ignore"):  # they compute with infinities on purpose
        return load_model_tests(kind="node")


def is_eligible(case) -> bool:
    """Whether its inputs and outputs are all tensors of our dtypes."""
    values = [*case.model.graph.input, *case.model.graph.output]
    return all(dtype_of(each.type.tensor_type.elem_type) is not None for each in values)


def run_case(yard: opyard.Client, case, device: str = "CPU") -> Outcome:
    def outcome(verdict: str, detail: object = "") -> Outcome:
        return Outcome(case.name, is_eligible(case), verdict, str(detail))

    try:
        with contextlib.closing(onnx_backend.prepare(case.model, device, client=yard)) as model:
            for inputs, expected in case.data_sets:
                actual = model.run(list(map(_array, inputs)))
                for found, wanted in zip(actual, map(_array, expected), strict=True):
                    _compare(found, wanted, case)
        if _is_random(case):
            _compare_distributions(yard, case, device)
    except _REFUSALS as error:
        return outcome(REFUSED, error)
    except (AssertionError, opyard.Error) as error:
        return outcome(WRONG, error)
    return outcome(PASSED)


def _array(value) -> np.ndarray:
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def _compare(found: np.ndarray, wanted: np.ndarray, case) -> None:
    """As the stock runner does, but for integers, which must be equal."""
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), (
        f"{found.dtype}{found.shape} is not {wanted.dtype}{wanted.shape}"
    )
    if _is_random(case):
        return
    if found.dtype.kind in "biu":
        np.testing.assert_array_equal(found, wanted)
    elif found.dtype.name == "bfloat16":
        found, wanted = found.astype(np.float32), wanted.astype(np.float32)
        np.testing.assert_allclose(found, wanted, max(case.rtol, 2**-6), case.atol)
    else:
        np.testing.assert_allclose(found, wanted, case.rtol, case.atol)


def _is_random(case) -> bool:
    """Its stored outputs are one draw of NumPy's generator. A Dropout's third input is its mode."""
    return any(
        node.op_type.startswith(("Random", "Bernoulli"))
        or (node.op_type == "Dropout" and len(node.input) == 3)
        for node in case.model.graph.node
    )


def _compare_distributions(yard: opyard.Client, case, device: str) -> None:
    """These cases work on each element by itself, so one run on many copies of their input gives
    many draws. Each element must have the range and the mean that the reference's has."""
    model = copy.deepcopy(case.model)
    for each in (model.graph.input[0], *model.graph.output):
        each.type.tensor_type.ClearField("shape")
    first, *others = map(_array, case.data_sets[0][0])
    inputs = [np.stack([first] * _DRAWS), *others]
    feeds = {each.name: x for each, x in zip(model.graph.input, inputs, strict=True)}
    ours = onnx_backend.run_model(model, inputs, device, client=yard)
    for pair in zip(ours, ReferenceEvaluator(model).run(None, feeds), strict=True):
        found, wanted = (each.astype(np.float64) for each in pair)
        for extreme in (np.min, np.max):
            np.testing.assert_allclose(extreme(found, 0), extreme(wanted, 0), case.rtol, case.atol)
        error = np.sqrt((found.var(0) + wanted.var(0)) / _DRAWS)
        gaps = abs(found.mean(0) - wanted.mean(0))
        assert (gaps <= _STANDARD_ERRORS * error + case.atol).all(), f"The means differ by {gaps}."


def page(outcomes: list[Outcome], yard: opyard.Client) -> str:
    counts = collections.Counter((each.is_eligible, each.verdict) for each in outcomes)

    def row(label: str, eligible: bool) -> str:
        numbers = [counts[eligible, verdict] for verdict in (PASSED, REFUSED, WRONG)]
        cells = " | ".join(f"{number:,}" for number in (sum(numbers), *numbers))
        return f"| {label} | {cells} | {numbers[0] / sum(numbers):.1%} |"

    refused = (each for each in outcomes if each.is_eligible and each.verdict == REFUSED)
    reasons = collections.Counter(reason for each in refused for reason in _reasons(each.detail))
    return "\n".join(
        [
            "# ONNX conformance\n",
            f"The node cases of onnx {onnx.__version__}, run through a real server on the CPU. "
            "Floats are compared at\neach case's own tolerance, and integers exactly. A case that "
            f"draws random numbers is judged by the range\nand the mean of {_DRAWS:,} draws. "
            "`python -m benchmarks.conformance --write` writes this page.\n",
            "| inputs and outputs | cases | passed | refused | wrong | share that passed |",
            "| --- | --- | --- | --- | --- | --- |",
            row("All tensors of our dtypes", True),
            row("Strings, sequences, optionals, or floats and integers under 16 and 8 bits", False),
            "\n## Why cases of the first row are refused\n",
            "A case may have several reasons.\n",
            "| reason | cases |",
            "| --- | --- |",
            *(f"| {reason} | {count} |" for reason, count in sorted(reasons.items())),
            "\n## Op types that are not supported\n",
            "These have neither an adaptation nor a function body in the standard.\n",
            *(f"- {domain}: {', '.join(names)}" for domain, names in _unsupported(yard).items()),
            "",
        ]
    )


def _reasons(detail: str) -> list[str]:
    _, *listed = detail.split("\n  ")
    return listed or [re.sub(r".*\(onnx\.(\w+)\): ", r"\1: ", detail)]


def _unsupported(yard: opyard.Client) -> dict[str, list[str]]:
    listing = yard._connection.query("/v1/adaptations", timeout=None, etag=None)["adaptations"]
    adapted, found = {each["op"] for each in listing}, collections.defaultdict(list)
    for schema in sorted(onnx.defs.get_all_schemas(), key=lambda each: (each.domain, each.name)):
        has_body = schema.has_function or schema.has_context_dependent_function
        if (
            not has_body
            and ".".join(filter(None, ["onnx", schema.domain, schema.name])) not in adapted
        ):
            found[schema.domain or "ai.onnx"].append(schema.name)
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.conformance")
    parser.add_argument("-k", default="", help="a regular expression for the cases' names")
    parser.add_argument("--url", help="a running server, in place of a private one")
    parser.add_argument("--device", default="CPU")
    parser.add_argument("--write", action="store_true", help=f"rewrite {PAGE.name}")
    args = parser.parse_args()
    cases = [case for case in node_cases() if args.write or re.search(args.k, case.name)]
    with opyard.connect(args.url) if args.url else opyard.local() as yard:
        outcomes = [run_case(yard, case, args.device) for case in cases]
        if args.write:
            PAGE.write_text(page(outcomes, yard), encoding="utf-8")
    for name, eligible, verdict, detail in outcomes:
        if verdict == WRONG or (eligible and verdict == REFUSED):
            print(f"{verdict} {name}: {' '.join(detail.split())[:300]}")
    counts = collections.Counter(each.verdict for each in outcomes if each.is_eligible)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    sys.exit(any(each.verdict == WRONG for each in outcomes))


if __name__ == "__main__":
    main()
