// The first view: a search over the ops, whose results are the rows of the matrix.

import * as api from "./api.js";
import { fill, h, muted, opLink, problem, prose, select, tag } from "./dom.js";
import { cells, heading, kindsOf, legend } from "./matrix.js";

const PAGE_ROWS = 250;
const ASKED_AT_ONCE = 25; // the first answer about an op takes the server milliseconds

/** Those that have every word. A match in the name comes before one in the doc. */
function matching(ops, text) {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const whole = words.join("_");
  const rank = ({ name }) => {
    const lower = name.toLowerCase();
    const tests = [lower === whole, lower.startsWith(whole), words.every((w) => lower.includes(w))];
    return [...tests, true].indexOf(true);
  };
  const found = ops.filter((op) =>
    words.every((w) => `${op.name} ${op.doc}`.toLowerCase().includes(w)),
  );
  return found.sort((a, b) => rank(a) - rank(b));
}

export async function catalogView(server, query, signal) {
  const listed = (filters) => api.get("v1/ops", filters, { signal }).then(({ ops }) => ops);
  const aboutNoOp = api.get("v1/support", { ops: "," }, { signal });
  const [all, { dtypes }] = await Promise.all([listed({}), aboutNoOp]);

  const search = h("input", {
    id: "search",
    type: "search",
    value: query.get("q"),
    placeholder: "Search names and docs",
    "aria-label": "Search the ops",
    "aria-keyshortcuts": "/",
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
  });
  const dtype = select(
    { "aria-label": "dtype" },
    [["", "Any dtype"], ...dtypes],
    query.get("dtype"),
  );
  const device = select(
    { "aria-label": "device" },
    [["", "Any device"], ...kindsOf(server)],
    query.get("device"),
  );
  const count = h("p.muted", { role: "status" });
  const [body, foot, trouble] = [h("tbody"), h("div.foot"), h("div")];

  const rows = new Map();
  const answered = new Set();
  let admitted = all;
  let shown = [];
  let limit = PAGE_ROWS;
  let isAsking = false;

  function rowOf(op) {
    if (!rows.has(op.name)) {
      const link = h("a", { href: opLink(op.name) }, op.name);
      const summary = h("span.summary", null, prose(op.doc.split("\n\n")[0].slice(0, 300)));
      const label = h("div", null, link, op.version && tag(`v${op.version}`, "accent"), summary);
      const unknown = h("td.unknown", { colspan: dtypes.length, "aria-label": "loading" });
      rows.set(op.name, h("tr", null, h("th", { scope: "row" }, label), unknown));
    }
    return rows.get(op.name);
  }

  /** From the top of whatever is shown by then, so that typing never waits for other rows. */
  async function askAboutShown() {
    if (isAsking) return;
    isAsking = true;
    try {
      for (;;) {
        const open = shown.filter(({ name }) => !answered.has(name));
        const names = open.slice(0, ASKED_AT_ONCE).map(({ name }) => name);
        if (!names.length) break;
        const { ops } = await api.get("v1/support", { ops: names.join(",") }, { signal });
        for (const name of names) {
          answered.add(name);
          rows.get(name).lastChild.replaceWith(...cells(dtypes, ops[name] ?? {}, kindsOf(server)));
        }
      }
    } catch (error) {
      fill(trouble, problem(error));
    }
    isAsking = false;
  }

  function draw() {
    const found = matching(admitted, search.value);
    shown = found.slice(0, limit);
    fill(body, shown.map(rowOf));
    fill(
      count,
      found.length === all.length ? `${all.length} ops` : `${found.length} of ${all.length} ops`,
    );
    fill(
      foot,
      !found.length && muted("No op matches."),
      found.length > limit && h("button", { type: "button", onclick: showMore }, "Show more"),
    );
    askAboutShown();
  }

  function showMore() {
    const next = limit;
    limit += PAGE_ROWS;
    draw();
    body.children[next].querySelector("a").focus();
  }

  function remember() {
    const state = Object.entries({ q: search.value, dtype: dtype.value, device: device.value });
    const text = new URLSearchParams(state.filter(([, value]) => value)).toString();
    if (!signal.aborted) history.replaceState(null, "", text ? `#/?${text}` : "#/");
  }

  async function filter() {
    const asked = { dtype: dtype.value, device: device.value };
    fill(trouble);
    body.setAttribute("aria-busy", "true");
    const found = await (asked.dtype || asked.device ? listed(asked) : Promise.resolve(all)).catch(
      (error) => void fill(trouble, problem(error)),
    );
    if (asked.dtype !== dtype.value || asked.device !== device.value) return;
    body.removeAttribute("aria-busy");
    admitted = found ?? [];
    draw();
  }

  function onkeydown(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const stops = [search, ...body.querySelectorAll("a")];
    if (event.key === "Enter" && event.target === search) stops[1]?.click();
    if (!step || !stops.includes(event.target)) return;
    event.preventDefault();
    stops[stops.indexOf(event.target) + step]?.focus();
  }

  search.addEventListener("input", () => (remember(), draw()));
  for (const each of [dtype, device]) each.addEventListener("change", () => (remember(), filter()));
  await filter();

  const content = h(
    "div.catalog",
    { onkeydown },
    h("h1", { tabindex: -1 }, "What runs here"),
    h("div.filters", { role: "search" }, search, dtype, device),
    h("div.spread", null, count, legend(kindsOf(server))),
    trouble,
    h("table.matrix", { "aria-label": "Ops by dtype and device" }, heading("op", dtypes), body),
    foot,
  );
  // On a phone, focusing the search would cover the list with a keyboard.
  return { content, focus: matchMedia("(pointer: coarse)").matches ? null : search };
}
