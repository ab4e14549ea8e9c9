"""The page, its curl line and the command line show each number exactly, in every dtype."""

import json

import ml_dtypes
import numpy as np
import pytest
from playwright.sync_api import expect

import opyard
from support.stores import command
from web.pages import card, field, press, run_copied_line

pytestmark = pytest.mark.heavy

INTEGERS = {"int64": [-(2**63), 2**53 + 1, 2**63 - 1], "uint64": [2**53 + 1, 2**64 - 1]}
FLOATS = {
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
    "float32": np.float32,
    "float64": np.float64,
}


def awkward(dtype):
    """Python floats that the dtype holds."""
    info = ml_dtypes.finfo(dtype)
    numbers = [1024, 32768, 2 ** (info.nmant + 1) - 1, 0.1, 1 / 3, -0.0, 1 + float(info.eps)]
    return np.array([*numbers, info.smallest_subnormal, info.max], dtype).tolist()


def bits(numbers):
    return [float(each).hex() for each in numbers]


def shown(page, dtype, text):
    """What `positive` shows for these values, and what its curl line gives."""
    page.goto("#/ops/positive/run")
    field(page, "x dtype").select_option(dtype)
    field(page, "x shape").fill("")
    field(page, "x values").fill(text)
    press(page, "Run")
    expect(card(page, "Result")).to_contain_text(f"out: {dtype}[")
    cells = card(page, "Result").locator(".values td").all_inner_texts()
    return cells, run_copied_line(page)["outputs"][0]["data"]


@pytest.mark.parametrize(
    ("dtype", "texts"),
    [
        ("bfloat16", ["1024", "-0", "1.0078125"]),
        ("float32", ["13651969", "-0", "134217728"]),
        *((name, list(map(str, numbers))) for name, numbers in INTEGERS.items()),
    ],
)
def test_a_number_is_shown_as_it_was_typed(page, dtype, texts):
    cells, replied = shown(page, dtype, f"[{', '.join(texts)}]")
    assert cells == texts
    assert [str(each).removesuffix(".0") for each in replied] == texts


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_are_exact(page, dtype):
    numbers = awkward(FLOATS[dtype])
    cells, replied = shown(page, dtype, json.dumps(numbers))
    assert bits(cells) == bits(replied) == bits(numbers)


@pytest.mark.parametrize(("dtype", "part"), [("complex64", np.float32), ("complex128", np.float64)])
def test_both_parts_of_a_complex_number_are_exact(page, dtype, part):
    pairs = list(zip(awkward(part), awkward(part)[::-1], strict=True))
    cells, replied = shown(page, dtype, json.dumps(pairs))
    parts = [(each.real, each.imag) for each in map(complex, cells)]
    assert list(map(bits, parts)) == list(map(bits, replied)) == list(map(bits, pairs))


def test_the_defaults_of_attributes_are_exact(page, site):
    defaults = {"seed": 2**63 - 1, "whole": 2.0, "zero": -0.0, "least": 5e-324}
    with opyard.connect(site.url) as yard:
        yard.register_op("web.defaults", signature="(n)->(n)", attrs=defaults)
        try:
            page.goto("#/ops/web.defaults")
            for value in defaults.values():
                row = card(page, "Signatures").get_by_role("cell").filter(has_text=f"= {value}")
                expect(row).to_have_count(1)
            page.goto("#/ops/web.defaults/run")
            for name, value in defaults.items():
                expect(field(page, name)).to_have_attribute("placeholder", str(value))
        finally:
            yard.remove_op("web.defaults")


def printed(site, *arguments):
    return command(*arguments, "--url", site.url)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_command_line_prints_floats_exactly(site, dtype):
    numbers = awkward(FLOATS[dtype])
    _, text = printed(site, "run", "astype", repr(numbers), f"dtype={dtype}").split("\n", 1)
    assert bits(text.strip("[]\n").split()) == bits(numbers)


def test_the_command_line_prints_complex_numbers_and_scalars_exactly(site):
    number = 0.1234567890123 - 1e-320j
    _, text = printed(site, "run", "positive", f"[{number}]").split()
    assert complex(text.strip("[]")) == number
    assert printed(site, "run", "astype", "32768", "dtype=float16").split()[-1] == "32768.0"


@pytest.mark.parametrize(
    ("dtype", "number"), [("bfloat16", 1.0078125), ("float16", 32768.0), ("float32", 2.0**27)]
)
def test_a_plan_shows_its_constants_exactly(site, dtype, number):
    assert f", {number})" in printed(site, "explain", "add", f"{dtype}[3]", str(number))
