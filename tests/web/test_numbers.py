"""The page, its curl line and the command line show each number exactly, in every dtype."""

import ast
import io
import json

import ml_dtypes
import numpy as np
import pytest
from playwright.sync_api import expect

import opyard
from opyard._core.dtypes import NAMES
from opyard._core.wire.tensors import to_numbers
from support.stores import command
from web.pages import card, copied, field, press, run_copied_line, saved, values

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
    field(page, "x dtype").select_option(dtype)
    field(page, "x values").fill(text)
    press(page, "Run")
    expect(card(page, "Result")).to_contain_text(f"out: {dtype}[")
    return values(page).all_inner_texts(), run_copied_line(page)["outputs"][0]["data"]


def test_numbers_are_shown_exactly(page):
    page.goto("#/ops/positive/run")
    for dtype, texts in [
        ("bfloat16", ["1024", "-0", "1.0078125"]),
        ("float32", ["13651969", "-0", "134217728"]),
        *((name, list(map(str, numbers))) for name, numbers in INTEGERS.items()),
    ]:
        cells, replied = shown(page, dtype, f"[{', '.join(texts)}]")
        assert cells == [str(each).removesuffix(".0") for each in replied] == texts

    for dtype, kind in FLOATS.items():
        numbers = awkward(kind)
        cells, replied = shown(page, dtype, json.dumps(numbers))
        assert bits(cells) == bits(replied) == bits(numbers), dtype

    for dtype, part in (("complex64", np.float32), ("complex128", np.float64)):
        pairs = list(zip(awkward(part), awkward(part)[::-1], strict=True))
        cells, replied = shown(page, dtype, repr([complex(*pair) for pair in pairs]))
        parts = [(each.real, each.imag) for each in map(complex, cells)]
        assert list(map(bits, parts)) == list(map(bits, replied)) == list(map(bits, pairs)), dtype


READ = """async (texts) => {
  const [{ parse }, json] = [await import("./web/literal.js"), await import("./web/json.js")];
  return texts.map((text) => {
    try { return json.stringify(parse(text)) } catch (error) { return error.name }
  });
}"""


def test_values_are_read_as_python_and_numpy_write_them(page):
    def decoded(value):
        if isinstance(value, dict):
            return complex(*map(float, value["complex"]))
        if isinstance(value, list):
            return list(map(decoded, value))
        return float(value) if isinstance(value, str) else value

    python = ["1,2,3", "[.5]", "True", "5.", "+1", "1_000", "1E+3", "2.e-2", "(1)", "(1,)", "1,"]
    python += ["[]", "[[], []]", "[[1, 2,], (3, 4)]", "(1-2j)", "[2j, 1e+3 + .5j]", "None", "007.5"]
    cases = {text: ast.literal_eval(text) for text in python}
    rng = np.random.default_rng(0)
    for shape in ((), (1,), (40,), (1, 2), (2, 1), (2, 3, 2)):
        x = rng.integers(-99, 99, shape) / 8
        odd = np.where(x > 0, x, rng.choice([np.nan, np.inf, -np.inf, 2.0**70], shape))
        for each in map(
            np.asarray, (x, x > 0, x.astype(np.int8), x.astype(np.float32), x * (1 - 2j), odd)
        ):
            with np.printoptions(floatmode="unique"):
                cases |= dict.fromkeys([str(each), repr(each), str(each.tolist())], each.tolist())
    for text in ("1 2; 3 4", "[1 2; 3 4]", "1\t2\n3\t4\n", "1,2\r\n3,4"):
        cases[text] = [[1, 2], [3, 4]]
    wrong = [
        "1-2",
        "1/3",
        "[1",
        "1]",
        "1,,2",
        "1.2.3",
        "0x10",
        "np.zeros(3)",
        "Truely",
        "[" * 9999,
        "{",
        "{1: 2}",
    ]
    page.goto("")
    for (text, value), read in zip(cases.items(), page.evaluate(READ, list(cases)), strict=True):
        assert read != "SyntaxError", text
        np.testing.assert_equal(decoded(json.loads(read)), value, text)
    assert page.evaluate(READ, wrong) == ["SyntaxError"] * len(wrong)


NPY = """async (tensors) => {
  const [{ npy }, json] = [await import("./web/saving.js"), await import("./web/json.js")];
  const bytesOf = async (tensor) => [...(await new Blob(npy(tensor)).bytes())];
  return Promise.all(json.parse(tensors).map(bytesOf));
}"""


def test_all_of_a_result_can_be_seen_copied_and_saved(page):
    page.goto("#/ops/arange/run?start=13&stop=&step=&dtype=")
    press(page, "Run")
    expect(values(page)).to_have_text(list(map(str, range(13))))

    x = np.arange(70.0).reshape(2, 35) / 3
    x[1, -3:] = [np.nan, -np.inf, -0.0]
    page.goto("#/ops/positive/run?x=float64")
    field(page, "x values").fill(str(x.tolist()))
    press(page, "Run")
    expect(values(page)).to_have_count(64)
    np.testing.assert_equal(json.loads(copied(page, "Copy out")), x)
    assert np.load(saved(page, "Save out as .npy").path()).tobytes() == x.tobytes()
    read = np.loadtxt(saved(page, "Save out as .csv").path(), delimiter=",")
    assert read.tobytes() == x.tobytes()


def test_a_saved_array_has_its_dtype_and_its_shape(page):
    def extremes(dtype):
        if dtype == "bool":
            return np.array([True, False])
        if "int" in dtype:
            return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        reals = np.array([*awkward(FLOATS.get(dtype, np.float32)), np.inf])
        return (reals + reals[::-1].clip(max=9) * 1j if "complex" in dtype else reals).astype(
            FLOATS.get(dtype, dtype)
        )

    arrays = [*map(extremes, NAMES), np.ones(()), np.ones((0, 3)), np.arange(6).reshape(1, 2, 3)]
    tensors = [
        {"dtype": x.dtype.name, "shape": x.shape, "data": to_numbers(x.ravel())} for x in arrays
    ]
    page.goto("")
    for x, content in zip(arrays, page.evaluate(NPY, json.dumps(tensors)), strict=True):
        expected = x.astype(np.float32) if x.dtype == ml_dtypes.bfloat16 else x
        np.testing.assert_array_equal(np.load(io.BytesIO(bytes(content))), expected, strict=True)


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
