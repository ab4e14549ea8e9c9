// The reply to a run.

import { code, h, muted, scroller, section, table } from "./dom.js";
import { counted, pinned, seconds, spec } from "./format.js";

const MOST_ROWS = 24;
const MOST_COLUMNS = 12;

/** With the server's digits, which are exact as a float64. The heading gives the dtype. */
function shown(value) {
  if (!Array.isArray(value)) return `${value}`.replace(/\.0$/, "");
  const [real, imaginary] = value.map(shown);
  return `${real}${imaginary.startsWith("-") ? "" : "+"}${imaginary}j`;
}

function indexOf(row, lengths) {
  const index = [];
  for (const length of lengths.toReversed()) {
    index.unshift(row % length);
    row = Math.floor(row / length);
  }
  return `[${[...index, ":"].join(", ")}]`;
}

/** A row for each index of the axes before the last. */
function grid({ name, shape, data }) {
  if (!data.length) return muted("It has no elements.");
  const lengths = shape.map(Number);
  const width = lengths.pop() ?? 1;
  const [height, across] = [
    Math.min(data.length / width, MOST_ROWS),
    Math.min(width, MOST_COLUMNS),
  ];
  const rows = Array.from({ length: height }, (_, row) =>
    h(
      "tr",
      null,
      lengths.length > 0 && h("th", { scope: "row" }, indexOf(row, lengths)),
      data.slice(row * width, row * width + across).map((value) => h("td", null, shown(value))),
    ),
  );
  return [
    scroller(`Values of ${name}`, h("table.values", null, h("tbody", null, rows))),
    height * across < data.length &&
      muted(`These are ${height * across} of ${counted(data.length, "value")}.`),
  ];
}

export function resultView({ op, devices, outputs, steps }, took) {
  const timed = steps?.map((step) => [
    code(step.ops.join(", ")),
    code(pinned(step.kernel, step.kernel_version)),
    step.workers ? `workers ${step.workers.join(", ")}` : step.device,
    seconds(step.seconds),
  ]);
  return section(
    "Result",
    h(
      "p.muted",
      { role: "status" },
      code(op),
      ` ran on ${devices.join(" and ")}. The round trip took ${seconds(took)}.`,
    ),
    outputs.map((output) => [h("h3", null, code(`${output.name}: ${spec(output)}`)), grid(output)]),
    timed && [h("h3", null, "Steps"), table(["ops", "kernel", "device", "time"], timed)],
  );
}
