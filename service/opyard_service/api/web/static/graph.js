// Draws a plan's graph as SVG. Its steps are one tab stop, and the arrow keys move among them.

import { svg } from "./dom.js";
import { isBoxing } from "./flow.js";
import { bytes, pinned } from "./format.js";
import { layOut } from "./layout.js";

const CHARACTER = 7.3; // the width of one, in the 12px monospace of views.css
const SMALL_CHARACTER = 6.4;
const LINE = 15;
const LINE_LENGTH = 24;
const ARROW = 6;

const clipped = (text) => (text.length > LINE_LENGTH + 4 ? `…${text.slice(-LINE_LENGTH)}` : text);

function wrapped(words) {
  const lines = [];
  for (const word of words) {
    if (lines.length && lines.at(-1).length + word.length < LINE_LENGTH)
      lines.push(`${lines.pop()} ${word}`);
    else lines.push(word);
  }
  return lines;
}

/** Its bold lines, its small ones, and any small text beside the bold. */
function textOf({ step, title, spec, sbp }) {
  if (!step) return [[clipped(title)], spec ? [spec] : []];
  if (isBoxing(step)) {
    const [from, to] = [step.inputs[0], spec].map((text) => text.match(/(\S+) on \[[^[]*$/)[1]);
    return [[step.kernel], [`${from} → ${to} · ${bytes(step.bytes_moved)}`]];
  }
  const how = [pinned(step.kernel, step.kernel_version)];
  if (!step.workers && step.device !== "cpu") how.push(step.device);
  const indent = "│ ".repeat(step.depth ?? 0);
  const ops = wrapped(step.ops.length ? step.ops : [step.op]).map((line) => indent + clipped(line));
  const result = [spec, sbp].filter(Boolean).join(" ");
  return step.ops.length > 1 ? [ops, [how.join(" · "), result]] : [ops, [result], how.join(" · ")];
}

function sizeOf(node) {
  const [bold, small, aside] = textOf(node);
  const beside = aside ? (aside.length + 2) * SMALL_CHARACTER : 0;
  const widths = [
    ...bold.map((line) => line.length * CHARACTER + beside),
    ...small.map((line) => line.length * SMALL_CHARACTER),
  ];
  return { width: Math.max(...widths, 24) + 22, height: (bold.length + small.length) * LINE + 10 };
}

function drawNode({ node, x, y, width, height }) {
  const [bold, small, aside] = textOf(node);
  const line = (look, at, ...text) =>
    svg(`text.${look}`, { x: width / 2, y: 16.5 + at * LINE }, text);
  const look = node.step?.ops.length > 1 ? ".fused" : isBoxing(node.step) ? ".boxing" : "";
  return svg(
    `g.node.${node.kind}${look}`,
    { transform: `translate(${x - width / 2} ${y})` },
    node.title && svg("title", null, node.title),
    svg("rect", { width, height, rx: node.step ? 7 : 13 }),
    bold.map((text, at) => line("bold", at, text, aside && svg("tspan.small", { dx: 9 }, aside))),
    small.map((text, at) => line("small", bold.length + at, text)),
  );
}

function drawEdge({ path, isView }, entry) {
  const [first, last] = [path[0], path.at(-1)];
  let d = `M${first.x} ${first.y + first.height}V${first.rowBottom}`;
  path.slice(1).forEach((box, at) => {
    const [from, x] = [path[at], box === last ? entry : box.x];
    const end = box === last ? box.rowTop - ARROW : box.rowTop;
    const middle = (from.rowBottom + end) / 2;
    d += `C${from.x} ${middle} ${x} ${middle} ${x} ${end}V${box === last ? last.y - ARROW : box.rowBottom}`;
  });
  const head = svg("path.head", { d: `M${entry - 3.5} ${last.y - ARROW}h7l-3.5 ${ARROW}z` });
  return svg(isView ? "g.edge.view" : "g.edge", null, svg("path", { d }), head);
}

/** The edges into a box enter side by side, in the order in which they arrive. */
function drawEdges(edges) {
  return [...Map.groupBy(edges, ({ reader }) => reader).values()].map((group) => {
    group.sort((a, b) => a.path.at(-2).x - b.path.at(-2).x);
    const { x, width } = group[0].path.at(-1);
    const step = Math.min(width / (group.length + 1), 44);
    return group.map((edge, at) => drawEdge(edge, x + (at - (group.length - 1) / 2) * step));
  });
}

/** Gives the picture, and the element of each step. */
export function drawGraph(label, nodes, choose) {
  const { boxes, edges, width, height } = layOut(nodes, sizeOf);
  const drawn = new Map([...boxes].map(([node, box]) => [node, drawNode(box)]));
  const inOrder = nodes.filter(({ step }) => step).sort((a, b) => a.index - b.index);
  const steps = new Map(inOrder.map((node) => [node, drawn.get(node)]));
  const stops = [...steps.values()];

  for (const [node, element] of steps) {
    element.setAttribute("role", "button");
    element.setAttribute("tabindex", element === stops[0] ? 0 : -1);
    element.setAttribute(
      "aria-label",
      `Step ${node.index + 1}: ${node.step.ops.join(", ") || node.step.op}`,
    );
    element.addEventListener("click", () => choose(node, { reveal: true }));
    element.addEventListener("keydown", (event) => {
      const moves = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 };
      const ends = { Home: 0, End: stops.length - 1 };
      if (event.key === "Enter" || event.key === " ") choose(node, { reveal: true });
      else if (event.key in moves || event.key in ends) {
        const at = ends[event.key] ?? node.index + moves[event.key];
        if (!stops[at]) return event.preventDefault();
        for (const each of stops) each.setAttribute("tabindex", each === stops[at] ? 0 : -1);
        stops[at].focus();
        choose(inOrder[at], { reveal: false });
      } else return;
      event.preventDefault();
    });
  }

  const size = { width, height, viewBox: `0 0 ${width} ${height}` };
  const picture = svg(
    "svg.graph",
    { ...size, role: "group", "aria-label": label },
    drawEdges(edges),
    [...drawn.values()],
  );
  picture.style.minWidth = `${0.75 * width}px`; // any smaller, and it scrolls instead
  return { picture, steps };
}
