// The first view: a search over the ops, whose results are the rows of the matrix.

import * as api from "./api.js";
import { fill, h, muted, opLink, problem, prose, select, tag } from "./dom.js";
import { cells, heading, kindsOf, legend } from "./matrix.js";

const PAGE_ROWS = 250;
const ASKED_AT_ONCE = 25; // the first answer about an op takes the server milliseconds

export async function catalogView(server, query, signal) {
  const listed = (filters) => api.get("v1/ops", filters, { signal }).then(({ ops }) => ops);
  const aboutNoOp = api.get("v1/support", { ops: "," }, { signal });
  let [all, { dtypes }] = await Promise.all([listed({}), aboutNoOp]);

  const search = h("input", {
    id: "search",
    type: "search",
    value: query.get("q"),
    maxlength: 200,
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
  let answered = new Set();
  let [found, shown] = [all, []];
  let limit = PAGE_ROWS;
  let isAsking = false;
  let searching = null;

  function rowOf(op) {
    if (!rows.has(op.name) || rows.get(op.name).version !== op.version) {
      const link = h("a", { href: opLink(op.name) }, op.name);
      const summary = h("span.summary", null, prose(op.doc.split("\n\n")[0].slice(0, 300)));
      const label = h("div", null, link, op.version && tag(`v${op.version}`, "accent"), summary);
      const unknown = h("td.unknown", { colspan: dtypes.length, "aria-label": "loading" });
      const element = h("tr", null, h("th", { scope: "row" }, label), unknown);
      rows.set(op.name, { version: op.version, element });
    }
    return rows.get(op.name).element;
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
        const asOfNow = answered;
        const { ops } = await api.get("v1/support", { ops: names.join(",") }, { signal });
        for (const name of names) {
          asOfNow.add(name);
          const { element } = rows.get(name);
          while (element.cells.length > 1) element.lastChild.remove();
          element.append(...cells(dtypes, ops[name] ?? {}, kindsOf(server)));
        }
      }
    } catch (error) {
      fill(trouble, problem(error));
    }
    isAsking = false;
  }

  function draw() {
    const focused = body.contains(document.activeElement) && document.activeElement;
    shown = found.slice(0, limit);
    fill(body, shown.map(rowOf));
    if (focused) focused.focus({ preventScroll: true });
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

  const filters = () => ({ q: search.value.trim(), dtype: dtype.value, device: device.value });
  const given = () => new URLSearchParams(Object.entries(filters()).filter(([, value]) => value));

  /** One search at a time, and then another if more was typed meanwhile. */
  async function catchUp() {
    body.setAttribute("aria-busy", "true");
    for (let asked = null; asked !== `${given()}` && !signal.aborted; draw()) {
      asked = `${given()}`;
      fill(trouble);
      const answer = asked ? listed(filters()) : Promise.resolve(all);
      found = await answer.catch((error) => (fill(trouble, problem(error)), []));
    }
    body.removeAttribute("aria-busy");
    searching = null;
  }

  const filter = () => (searching ??= catchUp());

  function onchange() {
    if (!signal.aborted) history.replaceState(null, "", given().size ? `#/?${given()}` : "#/");
    filter();
  }

  async function refresh() {
    [all] = await Promise.all([listed({}), searching]);
    answered = new Set();
    await filter();
  }

  async function onkeydown(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const isEnter = event.key === "Enter" && event.target === search;
    if (!isEnter && !(step && event.target.matches("#search, tbody a"))) return;
    event.preventDefault();
    if (searching) await searching; // the key is meant for the rows of what has been typed
    const stops = [search, ...body.querySelectorAll("a")];
    const at = stops.indexOf(document.activeElement);
    if (isEnter) stops[Math.max(at, 1)]?.click();
    else stops[at + step]?.focus();
  }

  for (const each of [search, dtype, device]) each.addEventListener("input", onchange);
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
  return { content, refresh, focus: matchMedia("(pointer: coarse)").matches ? null : search };
}
