"""The page, in Chromium. Every test also fails if it raises, or asks another site for anything."""

import json
import re
import threading
from urllib.parse import urlencode

import httpx
import numpy as np
import pytest
import scipy.special
from playwright.sync_api import Error, expect

import opyard
from support.servers import server_thread
from support.waiting import eventually
from web.pages import MARKUP, card, field, press, proxy, run_copied_line, saved, values, watched

pytestmark = pytest.mark.heavy

TOKEN = "a-token-for-this-test"

# The contrast of each piece of text against the nearest colour behind it, as WCAG defines that.
LEAST_CONTRAST = """() => {
  const parts = (colour) =>
    colour.match(/[\\d.]+/g).map((n) => n * (colour.startsWith("color(") ? 255 : 1));
  const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
  const light = (colour) => [0.2126, 0.7152, 0.0722]
    .reduce((sum, weight, at) => sum + weight * linear(parts(colour)[at] / 255), 0.05);
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return parts(colour)[3] === 0 ? behind(element.parentElement) : colour;
  };
  const shown = "body :not(title)";
  const hasText = (e) => [...e.childNodes].some((n) => n.nodeType === 3 && n.data.trim());
  return Math.min(...[...document.querySelectorAll(shown)].filter(hasText).map((element) => {
    const box = element.closest(".node, .region")?.querySelector("rect");
    const style = getComputedStyle(element);
    const a = light(box ? style.fill : style.color);
    const b = light(box ? getComputedStyle(box).fill : behind(element));
    return Math.max(a / b, b / a);
  }));
}"""

# Points along each edge that lie inside a box, and pairs of boxes that overlap.
COLLISIONS = """(graph) => {
  const boxes = [...graph.querySelectorAll(".node rect")].map((e) => e.getBoundingClientRect());
  const inside = (p, b) =>
    p.x > b.left + 1 && p.x < b.right - 1 && p.y > b.top + 1 && p.y < b.bottom - 1;
  const points = [...graph.querySelectorAll(".edge path:not(.head)")].flatMap((path) =>
    Array.from({ length: 40 }, (_, at) =>
      path.getPointAtLength((path.getTotalLength() * at) / 39)
        .matrixTransform(path.getScreenCTM())));
  const meet = (a, b) =>
    a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  return points.filter((p) => boxes.some((b) => inside(p, b))).length
    + boxes.filter((a) => boxes.some((b) => a !== b && meet(a, b))).length;
}"""

# The boxes of a region that do not lie on its ground.
STICKS_OUT = """(region) => {
  const [ground, ...boxes] =
    [...region.querySelectorAll("rect")].map((e) => e.getBoundingClientRect());
  return boxes.filter((b) =>
    b.left < ground.left || b.right > ground.right || b.top < ground.top || b.bottom > ground.bottom
  ).length;
}"""


def listed(page):
    return page.locator(".matrix tbody a")


def steps(page, title):
    return card(page, title).get_by_role("button")


def soon_shows(page, locator, text):
    """Skips the pauses between the page's polls, once `page.clock` is installed."""
    eventually(lambda: page.clock.run_for(250) or text in "".join(locator.all_inner_texts()))


def test_the_browser_resolves_no_name(browser, site):
    with browser.new_context() as context, pytest.raises(Error, match="ERR_NAME_NOT_RESOLVED"):
        context.new_page().goto(f"http://localhost:{site.port}/")


def test_the_matrix_marks_what_the_server_can_run(page, api):
    support = api.get("/support").json()
    page.goto("")
    expect(listed(page)).to_have_count(len(support["ops"]))
    expect(page.locator(".unknown")).to_have_count(0)
    marked = page.locator(".matrix tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.querySelectorAll('td')].map(c => c.childElementCount > 0))"
    )
    drawn = dict(zip(listed(page).all_inner_texts(), marked, strict=True))
    dtypes = support["dtypes"]
    assert drawn == {op: [d in on["cpu"] for d in dtypes] for op, on in support["ops"].items()}
    assert not any(drawn["web.declared"])


def test_the_matrix_tells_a_gpu_from_the_cpu(page, api):
    server, support = (api.get(path).json() for path in ("/server", "/support?ops=softmax"))
    server["devices"].append({**server["devices"][0], "name": "cuda:0", "model": "A card"})
    support["ops"]["softmax"] = {"cpu": ["float32", "float64"], "cuda:0": ["float16", "float32"]}
    page.route("**/v1/server", lambda route: route.fulfill(json=server))
    page.route("**/v1/support?*", lambda route: route.fulfill(json=support))
    page.goto("#/?q=softmax")
    row = page.locator(".matrix tbody tr").first
    for title in ("float16: cuda", "float32: cpu, cuda", "float64: cpu", "int8: does not run"):
        marks = row.get_by_title(title, exact=True).get_by_role("img")
        expect(marks).to_have_count(title.count("cpu") + title.count("cuda"))
    expect(row.get_by_role("img", name="cuda")).to_have_count(2)


def test_search_puts_names_before_docs_and_survives_going_back(page):
    page.goto("")
    field(page, "Search the ops").fill("SOFTMAX")
    expect(listed(page)).to_have_text(["softmax", "log_softmax", "attention"])
    field(page, "Search the ops").fill("bitwise")
    field(page, "dtype").select_option("float32")
    expect(page.get_by_text("No op matches.")).to_be_visible()
    field(page, "dtype").select_option("int8")
    listed(page).get_by_text("bitwise_xor").click()
    expect(page).to_have_title("bitwise_xor · opyard")
    page.go_back()
    expect(field(page, "dtype")).to_have_value("int8")
    expect(listed(page).first).to_have_text("bitwise_and")


def test_an_ops_page_has_its_signatures_kernels_and_conditions(page, api):
    page.goto("#/ops/split")
    expect(card(page, "Signatures").get_by_role("listitem")).to_have_count(2)
    expect(card(page, "Kernels")).to_contain_text("split_by_slices")
    page.goto("#/ops/matmul")
    for kernel in api.get("/ops/matmul/kernels").json()["kernels"]:
        name = page.get_by_role("cell", name=kernel["name"], exact=True)
        row = card(page, "Kernels").get_by_role("row").filter(has=name)
        expect(row).to_contain_text(kernel["when"].replace("True", "always"))
        expect(row).to_contain_text(kernel["reason"] or "available")


def test_each_version_has_its_page_and_each_kernel_its_report_and_use(clocked, api, site):
    page = clocked
    trials = api.get("/ops/web.double/kernels/twice/report").json()["report"]["trials"]
    page.goto("#/ops/web.double")
    reports = card(page, "Published kernels")
    expect(reports).to_contain_text(f"trials passed{trials:,}")
    expect(reports.locator("pre")).to_contain_text("x[i] + x[i]")
    field(page, "Version of twice").select_option("1")
    expect(reports.locator("pre")).to_contain_text("2 * x[i]")
    timings = api.get("/ops/web.double/kernels/twice@1/report").json()["report"]["timings"]
    expect(reports.locator("[data-label=call] code")).to_have_text([t["call"] for t in timings])
    expect(card(page, "Kernels").get_by_role("cell", name="measured")).to_be_visible()

    def column(name):
        return reports.locator(f"[data-label='{name}']")

    expect(column("calls")).to_have_text(["0", "0"])
    with opyard.connect(site.url) as yard:
        for _ in range(3):
            yard.using(kernel="twice").ops["web.double"](np.arange(4, dtype=np.float32))
    soon_shows(page, column("calls").first, "3")
    expect(column("calls")).to_have_text(["3", "0"])
    expect(column("checks")).to_have_text(["1", "0"])
    expect(column("tokens")).to_have_text(["anonymous", "none"])

    details = api.get("/ops/web.double/kernels/twice").json() | {"notes": [MARKUP]}
    later = {"saved_seconds": 2.5, "mismatches": 1, "ops": ["web.f@1"], "models": ["web.m@2"]}
    details["versions"][-1]["usage"] |= later
    page.route("**/kernels/twice@2", lambda route: route.fulfill(json=details))
    soon_shows(page, reports.locator(".notice"), MARKUP)
    shown = [column(name).first for name in ("time saved", "mismatches", "ops", "models")]
    assert [each.inner_text() for each in shown] == ["2.5 s", "1", "web.f@1", "web.m@2"]

    page.get_by_role("link", name="web.double@1").click()
    expect(page.get_by_text("not the current version")).to_be_visible()
    expect(page.get_by_text("The first version.")).to_be_visible()
    assert run_copied_line(page)["op"] == "web.double@1"


def test_markup_from_the_server_or_the_address_shows_as_text(page):
    for address, holder in [
        ("#/?q=web.markup", ".summary"),
        ("#/ops/web.markup", ".doc >> nth=0"),
        ("#/ops/web.markup/run", ".doc code"),
        ("#/ops/web.double", ".source pre"),
    ]:
        page.goto(address)
        expect(page.locator(holder)).to_contain_text(MARKUP)
        expect(page.locator("main :is(img, b, script)")).to_have_count(0)
    page.goto(f"#/ops/softmax/run?{urlencode({'x': MARKUP, 'axis': MARKUP})}")
    expect(field(page, "axis")).to_have_value(MARKUP)
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("<img cannot be read")
    page.goto("#/ops/<b>x%")
    expect(page.get_by_role("alert")).to_contain_text("There is no op named '%3Cb%3Ex%'")
    page.goto("#/ops/<b>x")
    expect(page.get_by_role("alert")).to_contain_text("There is no op named '<b>x'")
    refusal = page.evaluate("try { document.body.innerHTML = '<b>' } catch (e) { e.name }")
    assert refusal == "TypeError"
    page.faults.clear()  # the browser logged that refusal


def test_the_form_runs_what_is_typed_and_its_curl_line_does_the_same(page):
    x = np.array([[1.0, 2.0], [3.0, 5.0]])
    page.goto("#/ops/softmax/run")
    field(page, "x dtype").select_option("float64")
    field(page, "x shape").fill("2, 2")
    field(page, "x values").fill(str(x.tolist()))
    field(page, "axis").fill("0")
    page.get_by_label("Time each step").check()
    press(page, "Run")
    expect(values(page)).to_have_count(4)
    shown = list(map(float, values(page).all_inner_texts()))
    np.testing.assert_allclose(shown, scipy.special.softmax(x, axis=0).ravel())
    expect(card(page, "Result").get_by_role("cell", name="exp", exact=True)).to_be_visible()
    assert run_copied_line(page)["outputs"][0]["data"] == shown


def test_numbers_keep_their_digits_and_their_kind(page):
    page.goto("#/ops/add/run")
    for name, text in (("x1", f"[{2**62 + 1}]"), ("x2", "2")):
        field(page, f"{name} dtype").select_option("")
        field(page, f"{name} values").fill(text)
    press(page, "Run")
    expect(values(page)).to_have_text([str(2**62 + 3)])
    field(page, "x2 values").fill("2.0")
    press(page, "Run")
    expect(card(page, "Result")).to_contain_text("out: float64[1]")


def test_random_values_are_shown_and_the_curl_line_repeats_the_run(page, tmp_path):
    def numbers(title):
        return np.array(values(page, title).all_inner_texts(), float)

    page.goto("#/ops/negative/run")
    example = field(page, "x values").input_value()
    field(page, "x dtype").select_option("float16")
    expect(field(page, "x values")).to_have_value(example)
    field(page, "x dtype").select_option("int16")
    press(page, "Run")
    expect(values(page, "Random inputs")).to_have_count(6)
    assert numbers("Result").any()
    assert list(-numbers("Random inputs")) == list(numbers("Result"))
    assert run_copied_line(page)["outputs"][0]["data"] == list(numbers("Result"))

    page.goto("#/ops/concat/run")
    page.get_by_role("button", name="Add a tensor").click()
    for at in range(3):
        page.get_by_label(re.compile(rf"\[{at}\] shape")).fill("20x40")
    page.reload()
    press(page, "Run")
    expect(card(page, "Result")).to_contain_text("out: float32[60,40]")
    download = saved(page, "Save call.json")
    download.save_as(tmp_path / download.suggested_filename)
    whole = np.reshape(run_copied_line(page, tmp_path)["outputs"][0]["data"], (60, 40))
    assert list(numbers("Result")) == list(whole[:32, :32].flat)
    press(page, "Next columns of out")
    field(page, "First of the rows of out").fill("50")
    assert list(numbers("Result")) == list(whole[50:, 32:].flat)


def test_typed_values_bring_their_own_shape(page):
    page.goto("#/ops/matmul/run")
    field(page, "x1 values").fill("[[1,2],[3,4]]")
    field(page, "x2 values").fill("1,2,3")
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("x1 is float32[2,2], x2 is float32[3].")
    for shape, text, expected in [
        (None, "[.5 True]", ["2.5", "5.5"]),
        (None, "1 0\n0 1", ["1", "2", "3", "4"]),
        ("2, 3", "1 0 0 0 1 1", ["1", "2", "2", "3", "4", "4"]),
    ]:
        if shape:
            field(page, "x2 shape").fill(shape)
            field(page, "x2 values").clear()
            field(page, "x2 values").press_sequentially(text)
        else:
            field(page, "x2 values").fill(text)
        field(page, "x2 values").press("Enter")
        expect(values(page)).to_have_text(expected)


def test_a_mistake_is_shown_at_its_field_and_can_be_mended(page):
    page.goto("#/ops/sum/run")
    field(page, "x dtype").select_option("int8")
    for label, text, complaint in [
        ("x values", "[1, ", "A bracket is not closed. Write numbers such as 1, 2, 3"),
        ("x values", "1, two", "two cannot be read."),
        ("x values", "[[1], [2, 3]]", "Its rows differ in length."),
        ("x values", "[128]", "128 does not fit in int8."),
        ("x values", "[.5]", "0.5 does not fit in int8."),
        ("x shape", "two", "A shape is whole numbers"),
        ("x shape", "3", "This shape takes 3 values, not 2."),
        ("keepdims", "yes", "Write true or false."),
    ]:
        field(page, "x values").fill("1, 2")
        field(page, label).fill(text)
        press(page, "Run")
        expect(page.get_by_role("alert")).to_contain_text(f"Check {label}")
        expect(page.get_by_role("alert")).to_contain_text(complaint)
        expect(field(page, label)).to_be_focused()
    field(page, "keepdims").fill("True")
    field(page, "axis").fill("(0,)")
    field(page, "dtype").fill("it's")
    with page.expect_response("**/run") as refused:
        press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text(refused.value.headers["x-request-id"])
    assert run_copied_line(page)["code"] == "invalid_call"  # the quote got through the shell
    field(page, "dtype").fill("np.int32")
    press(page, "Run")
    expect(card(page, "Result")).to_contain_text("out: int32[1]")
    field(page, "x values").clear()
    field(page, "x shape").fill("2000, 2000")
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("at most 1,048,576 values")


def test_what_was_typed_is_kept_and_the_address_has_the_shapes(page, browser, site):
    def expect_form(page, shape, text):
        expect(field(page, "x shape")).to_have_value(shape)
        expect(field(page, "x values")).to_have_value(text)
        expect(field(page, "axis")).to_have_value("0")
        expect(field(page, "device")).to_have_value("cpu")

    page.goto("#/ops/softmax/run")
    example = field(page, "x values").input_value()
    field(page, "x values").fill("[[1, 2]]")
    field(page, "axis").fill("0")
    field(page, "device").select_option("cpu")
    address = f"{site.url}/#/ops/softmax/run?x=float32[1,2]&axis=0&options.device=cpu"
    assert page.url == address
    for tab in ("Overview", "Plan"):
        page.get_by_role("link", name=tab).click()
        expect(page.locator(".tabs [aria-current]")).to_have_text(tab)
    expect(card(page, "After fusion")).to_contain_text("float32[1,2]")
    field(page, "x values").fill("7 8 9")
    page.reload()
    expect_form(page, "3", "7 8 9")
    page.evaluate("history.go(-2)")
    expect_form(page, "1, 2", "[[1, 2]]")
    with watched(browser, f"{site.url}/") as teammates:
        teammates.goto(address)
        expect_form(teammates, "1, 2", "")
    press(page, "Reset")
    expect(field(page, "x values")).to_have_value(example)
    assert page.url == f"{site.url}/#/ops/softmax/run"


def test_a_teammates_writes_appear(clocked, site):
    page = clocked
    page.goto("#/?q=web.late")
    expect(page.get_by_text("No op matches.")).to_be_visible()
    with opyard.connect(site.url) as yard:
        yard.register_op("web.late", lambda x: x + 1)
        soon_shows(page, listed(page), "web.late")
        expect(field(page, "Search the ops")).to_be_focused()
        page.keyboard.press("Enter")
        expect(page).to_have_title("web.late@1 · opyard")
        yard.register_op("web.late", lambda x: x + 2, doc="Two more.", replace=True)
        soon_shows(page, page.locator(".doc"), "Two more.")
        page.get_by_role("link", name="Run").click()
        press(page, "Run")
        expect(values(page)).to_have_count(6)
        yard.remove_op("web.late")
        soon_shows(page, page.locator(".notice"), "This op has been removed.")
        expect(values(page)).to_have_count(6)


def test_a_plan_is_drawn_before_and_after_fusion_with_its_source(page, api):
    page.goto("#/ops/attention/plan")
    expect(steps(page, "After fusion")).to_have_count(1)
    expect(field(page, "source")).to_contain_text("int attention(")

    # A GPU has no kernel for it, so there it is expanded.
    field(page, "device").select_option("cuda")
    press(page, "Explain")
    expect(steps(page, "After fusion")).to_have_count(3)
    call = api.get("/ops/attention/example").json()["example"]["large"]
    options = [{"fuse": fuse, "device": "cuda", "suppose": True} for fuse in (False, True)]
    before, after = (
        api.post("/ops/attention/explain", json={**call, "options": each}).json()["steps"]
        for each in options
    )
    expect(steps(page, "Before fusion")).to_have_text([re.compile(s["op"]) for s in before])
    expect(card(page, "Before fusion").locator(".kin")).to_have_count(len(after[1]["ops"]))
    assert field(page, "source").text_content() == after[1]["source"]
    for title in ("Before fusion", "After fusion"):
        figure = card(page, title)
        # The transpose of k is no step, and must not cut k off from its reader.
        expect(figure.locator(".input .bold")).to_have_text(["q", "k", "v"])
        expect(figure.locator(".edge.view")).to_have_count(1)
        assert figure.locator("svg").evaluate(COLLISIONS) == 0

    steps(page, "Before fusion").nth(2).click()
    expect(field(page, "The chosen step")).to_contain_text("Step 3: max")
    assert field(page, "source").text_content() == before[2]["source"]
    expect(steps(page, "After fusion").nth(1)).to_have_class(re.compile("kin"))
    expect(field(page, "source")).to_contain_text("__global__")


def test_a_plan_for_the_cluster_shows_its_boxing_and_its_workers(page, site):
    with opyard.connect(site.url) as yard:
        rows = yard.put(np.ones((6, 4), np.float32), sbp="S(0)")
        moved = yard.using(device="cluster").explain("softmax", rows, axis=0).bytes_moved
        page.goto("#/ops/softmax/run")
        field(page, "x dtype").select_option("")
        field(page, "x values").fill(json.dumps({"id": rows.id}))
        field(page, "axis").fill("0")
        field(page, "device").select_option("cluster")
        press(page, "Explain")
        figure = card(page, "After fusion")
        expect(figure).to_contain_text(f"{moved} B moved")
        expect(figure.locator(".input .bold")).to_have_text(["x"])
        assert figure.locator("svg").evaluate(COLLISIONS) == 0
        boxing = figure.locator(".boxing").first
        expect(boxing).to_have_text("all-to-allS(0) → S(1) · 48 B")
        boxing.click()
        expect(field(page, "The chosen step")).to_contain_text("workers0, 1moves48 B")

        page.get_by_label("Time each step").check()
        press(page, "Run")
        expect(values(page)).to_have_text([str(float(np.float32(1 / 6)))] * 24)
        expect(card(page, "Result")).to_contain_text("workers 0, 1")


def test_a_plan_draws_its_loops_and_branches_around_their_steps(page, site):
    def body(x):
        def step(y):
            return opyard.cond(y.any(), np.sin, np.cos, y)

        return np.tanh(opyard.while_loop(lambda y: y.all(), step, x))

    with opyard.connect(site.url) as yard:
        yard.register_op("web.loop", body)
        page.goto("#/ops/web.loop/plan")
        drawn, figure = steps(page, "Before fusion"), card(page, "Before fusion")
        expect(drawn.filter(has_text="tanh")).to_be_visible()
        yard.remove_op("web.loop")
    loop = figure.get_by_role("group", name="Loop at step 2")
    for caption, texts in [
        ("condition", ["state", "all", "go on?"]),
        ("body, while that is true", ["state", "any", "cond", "next state"]),
        ("if true", ["state", "sin", "result"]),
        ("if false", ["state", "cos", "result"]),
    ]:
        region = field(loop, caption)
        expect(region.locator(".node")).to_contain_text(texts)
        assert region.evaluate(STICKS_OUT) == 0, caption
    expect(loop.locator(".again")).to_have_count(1)
    expect(loop.locator(".node").filter(has_text="tanh")).to_have_count(0)
    assert figure.locator("svg").evaluate(COLLISIONS) == 0
    expect(page.locator(".notes")).to_contain_text("Guards: x is float32[")
    expect(page.locator(".notes")).to_contain_text("A coloured edge")
    expect(page.locator(".notes")).not_to_contain_text("A dashed edge")
    drawn.filter(has_text="cond").click()
    expect(field(page, "The chosen step")).to_contain_text("insidebody of step 2: while_loop")


def test_the_servers_page_has_its_workers_and_whatever_limits_it_lists(page, api):
    server = api.get("/server").json()
    later = {"a_bytes": 3 * 2**20, "a_count": 12_000, "a_seconds": 0.5, "an_absent": None}
    server["limits"] |= later
    page.route("**/v1/server", lambda route: route.fulfill(json=server))
    page.goto("#/server")
    expect(card(page, "Limits").locator("dt")).to_have_text(sorted(server["limits"]))
    for name, text in zip(later, ["3 MiB", "12,000", "0.5 s", "none"], strict=True):
        expect(card(page, "Limits").locator(f"dt:has(:text-is('{name}')) + dd")).to_have_text(text)
    addresses = [re.compile(re.escape(worker["address"])) for worker in server["workers"]]
    expect(card(page, "Cluster").locator("tbody tr")).to_have_text(addresses)
    expect(page.get_by_role("banner")).to_contain_text("2 workers")


def test_the_servers_page_follows_the_calls(page, site):
    def call():
        with opyard.connect(site.url) as yard:
            while not is_done.wait(0.02):
                yard.ops.cbrt(np.ones(4))

    page.goto("#/server")
    expect(card(page, "Devices")).to_be_visible()
    is_done = threading.Event()
    (load := threading.Thread(target=call)).start()
    try:
        row = card(page, "The last 5 seconds").get_by_role("row").filter(has_text="cbrt")
        expect(row.get_by_role("cell")).to_contain_text(["cbrt", "anonymous", "cpu"])
    finally:
        is_done.set()
        load.join()
    assert 0 < float(row.locator("[data-label='calls/s']").inner_text()) <= 50
    page.route("**/v1/**", lambda route: route.abort())
    expect(page.locator("#offline")).to_contain_text("This view may be out of date.")


def test_a_very_long_plan_is_drawn_in_part(page, site):
    def chain(x):
        for _ in range(300):
            x = np.sin(x) + x
        return x

    with opyard.connect(site.url) as yard:
        yard.register_op("web.chain", chain)
        page.goto("#/ops/web.chain/plan")
        expect(steps(page, "Before fusion")).to_have_count(500)
        yard.remove_op("web.chain")
    expect(card(page, "Before fusion")).to_contain_text("600 steps")
    expect(card(page, "After fusion").locator(".output")).to_have_count(1)


def test_the_keyboard_alone_finds_runs_and_inspects(page):
    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(25):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        pytest.fail(f"Tab never reaches {target}")

    page.goto("#/ops/add")
    expect(page.get_by_role("heading", name="add")).to_be_focused()
    page.keyboard.press("/")
    expect(field(page, "Search the ops")).to_be_focused()
    page.keyboard.type("softmax")
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("heading", name="log_softmax")).to_be_focused()

    tab_to(page.get_by_role("link", name="Run"))
    page.keyboard.press("Enter")
    tab_to(field(page, "x values"))
    page.keyboard.press("Enter")
    expect(values(page)).to_have_count(6)

    tab_to(page.get_by_role("link", name="Plan"))
    page.keyboard.press("Enter")
    tab_to(steps(page, "Before fusion").first)
    page.keyboard.press("ArrowDown")
    expect(steps(page, "Before fusion").nth(1)).to_be_focused()
    expect(field(page, "The chosen step")).to_contain_text("Step 2: subtract")
    page.keyboard.press("Tab")
    expect(steps(page, "After fusion")).to_be_focused()


def test_on_a_phone_every_view_fits_and_is_legible(browser, site):
    def check(address):
        for width, scheme in ((360, "dark"), (390, "light")):
            page.set_viewport_size({"width": width, "height": 740})
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate("document.documentElement.scrollWidth") == width, address
            assert page.evaluate(LEAST_CONTRAST) >= 4.5, (address, scheme)
            background = page.evaluate("getComputedStyle(document.body).backgroundColor")
            assert (max(map(int, re.findall(r"\d+", background))) < 64) == (scheme == "dark")

    phone = {"viewport": {"width": 390, "height": 740}, "is_mobile": True, "has_touch": True}
    with watched(browser, f"{site.url}/", **phone) as page:
        for address, last in [
            ("#/?q=bitwise", ".mark >> nth=20"),
            ("#/ops/matmul", ".listing >> nth=1"),
            ("#/ops/web.double", ".report .facts"),
            ("#/ops/concat/run", ".variadic"),
            ("#/ops/layer_norm/plan", ".source"),
            ("#/ops/scan/plan", ".region >> nth=3"),
            ("#/server", ".limits"),
            ("#/ops/absent", ".problem"),
        ]:
            page.goto(address)
            expect(page.locator(last)).to_be_visible()
            check(address)
        page.goto("#/ops/layer_norm/run?x=float32[40,3]")
        press(page, "Run")
        expect(values(page).first).to_be_in_viewport(ratio=1)
        check("a result")


def test_a_token_is_asked_for_kept_and_held_to_its_scopes(browser, data_dir):
    def sign_in(token):
        field(page, "Token").fill(token)
        page.keyboard.press("Enter")

    admin = {"headers": {"Authorization": f"Bearer {TOKEN}"}, "trust_env": False}
    with server_thread(data_dir, token=TOKEN) as (url, _), watched(browser, f"{url}/") as page:
        page.clock.install()
        for address in ("#/ops/add/run", "docs"):
            page.goto(address)
            sign_in("wrong")
            expect(page.get_by_role("alert")).to_contain_text("The token is wrong.")
        sign_in(TOKEN)
        page.locator("[data-path='/v1/server']").click()
        page.locator(".try-out__btn").click()
        with page.expect_response(f"{url}/v1/server") as answer:
            page.locator(".execute").click()
        assert answer.value.status == 200
        page.goto("#/ops/add/run")
        expect(page).to_have_title("add · opyard")
        page.get_by_role("link", name="Server").click()
        expect(card(page, "Devices")).to_be_visible()
        expect(card(page, "Cluster")).to_have_count(0)
        page.go_back()
        page.reload()
        press(page, "Run")
        expect(values(page)).to_have_count(6)
        assert TOKEN not in page.content() + page.url
        assert run_copied_line(page, OPYARD_TOKEN=TOKEN)["op"] == "add"

        field(page, "x1 values").fill("1")
        press(page, "Forget token")
        assert page.evaluate("sessionStorage.length + localStorage.length") == 0
        made = httpx.post(f"{url}/v1/tokens", json={"name": "ann", "scopes": ["read"]}, **admin)
        sign_in(made.json()["token"])
        press(page, "Explain")
        expect(steps(page, "After fusion")).to_have_count(1)
        press(page, "Run")
        expect(page.get_by_role("alert")).to_contain_text("lacks the scope run")

        httpx.delete(f"{url}/v1/tokens/ann", **admin)
        soon_shows(page, page.locator("main label"), "Token")
        expect(field(page, "Token")).to_be_focused()


def test_it_works_under_a_proxys_prefix(browser, site):
    with proxy(site.port, "/team/yard/") as base, watched(browser, base) as page:
        page.goto("#/?q=topk")
        listed(page).first.click()
        assert run_copied_line(page)["op"] == "topk"
        expect(field(page, "curl line")).to_contain_text(f"{base}v1/ops/topk/run")
        page.get_by_role("link", name="Run").click()
        press(page, "Run")
        expect(card(page, "Result")).to_contain_text("indices: int64")
        page.get_by_role("link", name="REST API").click()
        expect(page.locator(".servers select")).to_have_value(base)


def test_a_lost_connection_is_reported_and_can_be_tried_again(page):
    page.goto("#/ops/add")
    expect(page).to_have_title("add · opyard")
    page.route("**/v1/**", lambda route: route.abort())
    page.get_by_role("link", name="Run").click()
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached.")
    expect(page.get_by_role("button", name="Try again")).to_be_visible()
    page.unroute("**/v1/**")
    page.evaluate("document.querySelector('main button')?.click()")  # unless it has tried by itself
    expect(field(page, "x1 values")).to_be_visible()
