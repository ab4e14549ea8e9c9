// A tensor's values, a part at a time, with buttons that copy and save all of them.

import { code, fill, h, muted, scroller } from "./dom.js";
import { spec } from "./format.js";
import { csv, npy, npyDtype, save } from "./saving.js";
import { copyButton } from "./snippet.js";
import { asText, shown } from "./tensor.js";

const ROWS = 32;
const COLUMNS = 32;
const OF_A_VECTOR = 512;

const range = (from, to) => Array.from({ length: to - from }, (_, at) => from + at);

/** Chooses up to `most` indices of `length`. Its element is null if that is all of them. */
function pager(noun, name, length, most, onchange) {
  const first = h("input", { type: "number", min: 0, max: length - 1, value: 0 });
  first.ariaLabel = `First of the ${noun} of ${name}`;
  const start = () => Math.max(0, Math.min(Math.trunc(first.valueAsNumber || 0), length - 1));
  const indices = () => range(start(), Math.min(start() + most, length));
  const button = (word, sign, step) => {
    const onclick = () => ((first.value = Math.max(start() + step, 0)), update(), onchange());
    return h(
      "button",
      { type: "button", "aria-label": `${word} ${noun} of ${name}`, onclick },
      sign,
    );
  };
  const [back, next, rest] = [button("Previous", "‹", -most), button("Next", "›", most), h("span")];

  function update() {
    back.disabled = start() === 0;
    next.disabled = start() + most >= length;
    fill(rest, `to ${indices().at(-1).toLocaleString("en")} of ${length.toLocaleString("en")}`);
  }

  first.addEventListener("input", () => (update(), onchange()));
  update();
  return {
    indices,
    element: length > most ? h("div.pager", null, noun, first, rest, back, next) : null,
  };
}

function indexOf(row, lengths) {
  const index = [];
  for (const length of lengths.toReversed()) {
    index.unshift(row % length);
    row = Math.floor(row / length);
  }
  return `[${[...index, ":"].join(", ")}]`;
}

/** A row for each index of the axes before the last. A vector's one row wraps. */
function grid({ name, shape, data }) {
  const lengths = shape.map(Number);
  const width = lengths.pop() ?? 1;
  const isVector = !lengths.length;
  const table = h(isVector ? "table.values.vector" : "table.values");
  const rows = pager("rows", name, data.length / width, ROWS, draw);
  const columns = isVector
    ? pager("values", name, width, OF_A_VECTOR, draw)
    : pager("columns", name, width, COLUMNS, draw);

  function draw() {
    const across = columns.indices();
    const cell = (row, at) =>
      h("td", { title: isVector && `[${at}]` }, shown(data[row * width + at]));
    const lines = rows.indices().map((row) =>
      h(
        "tr",
        null,
        !isVector && h("th", { scope: "row" }, indexOf(row, lengths)),
        across.map((at) => cell(row, at)),
      ),
    );
    const heads = across.map((at) => h("th", { scope: "col" }, at));
    const head = !isVector && h("thead", null, h("tr", null, h("th"), heads));
    fill(table, head, h("tbody", null, lines));
    const longest = Math.max(...[...lines[0].cells].map((each) => each.textContent.length));
    table.style.setProperty("--cell", `${longest}ch`);
  }

  draw();
  const pagers = [rows.element, columns.element].filter(Boolean);
  return [pagers.length > 0 && h("div.pagers", null, pagers), scroller(`Values of ${name}`, table)];
}

export function valuesView(tensor) {
  const { name, dtype, data } = tensor;
  const saver = (ending, partsOf, title) => {
    const onclick = () => save(name + ending, ...partsOf(tensor));
    const attributes = {
      type: "button",
      "aria-label": `Save ${name} as ${ending}`,
      title,
      onclick,
    };
    return h("button.small", attributes, `Save ${ending}`);
  };
  const tools = [
    copyButton(`Copy ${name}`, () => asText(tensor)),
    saver(".npy", npy, `As ${npyDtype(dtype)}`),
    saver(".csv", csv),
  ];
  const heading = h("h3", null, code(`${name}: ${spec(tensor)}`));
  return [
    h("div.spread", null, heading, h("div.tools", null, tools)),
    data.length ? grid(tensor) : muted("It has no elements."),
  ];
}
