// The table of ops by dtype, in which each cell has a mark for each kind of device that runs it.

import { h } from "./dom.js";

export const kindOf = (device) => device.split(":")[0];
export const kindsOf = (server) => [...new Set(server.devices.map(({ name }) => kindOf(name)))];

const SHORT = { bfloat: "bf", float: "f", uint: "u", int: "i", complex: "c" };
const short = (dtype) => dtype.replace(/^[a-z]+(?=\d)/, (stem) => SHORT[stem] ?? stem);
const family = (dtype) => dtype?.replace(/^b(?=float)|\d+/g, "");

const mark = (kind, attributes) => h(`span.mark.${kind === "cpu" ? "cpu" : "gpu"}`, attributes);

export function legend(kinds) {
  return h(
    "p.legend",
    null,
    kinds.map((kind) => h("span", null, mark(kind), `runs on ${kind}`)),
  );
}

const cellOf = (tag, dtypes, at) =>
  family(dtypes[at]) === family(dtypes[at - 1]) ? `${tag}.dtype` : `${tag}.dtype.first`;

export function heading(corner, dtypes) {
  const cells = dtypes.map((dtype, at) =>
    h(
      cellOf("th", dtypes, at),
      { scope: "col", "aria-label": dtype },
      h("abbr", { title: dtype }, short(dtype)),
    ),
  );
  return h("thead", null, h("tr", null, h("th", { scope: "col" }, corner), cells));
}

/** `support` has the dtypes that run, by device. */
export function cells(dtypes, support, kinds) {
  const devices = Object.entries(support);
  return dtypes.map((dtype, at) => {
    const runs = kinds.filter((kind) =>
      devices.some(([name, list]) => kindOf(name) === kind && list.includes(dtype)),
    );
    const marks = runs.map((kind) => mark(kind, { role: "img", "aria-label": kind }));
    const title = `${dtype}: ${runs.join(", ") || "does not run"}`;
    return h(cellOf("td", dtypes, at), { title }, marks);
  });
}
