// Draws a plan's graph as SVG. Its steps are one tab stop, and the arrow keys move among them.

import { svg } from "./dom.js";
import { isBoxing } from "./flow.js";
import { bytes, pinned } from "./format.js";
import { layOut } from "./layout.js";
import { isLoop, nested } from "./regions.js";

const CHARACTER = 7.3; // the width of one, in the 12px monospace of views.css
const SMALL_CHARACTER = 6.4;
const LINE = 15;
const LINE_LENGTH = 24;
const ARROW = 6;
const PAD = 6; // around a region
const CAPTION = 19;
const BETWEEN = 18; // a loop's condition and its body
const BACK_LANE = 14;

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
  const ops = wrapped(step.ops.length ? step.ops : [step.op]).map(clipped);
  const more = step.outputs.length > 1 && `+${step.outputs.length - 1} more`;
  const result = [spec, sbp, more].filter(Boolean).join(" ");
  return step.ops.length > 1 ? [ops, [how.join(" · "), result]] : [ops, [result], how.join(" · ")];
}

function labelSize(node) {
  const [bold, small, aside] = textOf(node);
  const beside = aside ? (aside.length + 2) * SMALL_CHARACTER : 0;
  const widths = [
    ...bold.map((line) => line.length * CHARACTER + beside),
    ...small.map((line) => line.length * SMALL_CHARACTER),
  ];
  return { width: Math.max(...widths, 24) + 22, height: (bold.length + small.length) * LINE + 10 };
}

const moved = (x, y) => ({ transform: `translate(${x} ${y})` });

function drawLabel(node, { width, height }) {
  const [bold, small, aside] = textOf(node);
  const line = (look, at, ...text) =>
    svg(`text.${look}`, { x: width / 2, y: 16.5 + at * LINE }, text);
  const look = node.step?.ops.length > 1 ? ".fused" : isBoxing(node.step) ? ".boxing" : "";
  return svg(
    `g.node.${node.kind}${look}`,
    null,
    node.title && svg("title", null, node.title),
    svg("rect", { width, height, rx: node.step ? 7 : 13 }),
    bold.map((text, at) => line("bold", at, text, aside && svg("tspan.small", { dx: 9 }, aside))),
    small.map((text, at) => line("small", bold.length + at, text)),
  );
}

const headDown = (x, y) => svg("path.head", { d: `M${x - 3.5} ${y - ARROW}h7l-3.5 ${ARROW}z` });

function drawEdge({ path, isView, isFlag }, entry) {
  const [first, last] = [path[0], path.at(-1)];
  let d = `M${first.x} ${first.y + first.height}V${first.rowBottom}`;
  path.slice(1).forEach((box, at) => {
    const [from, x] = [path[at], box === last ? entry : box.x];
    const end = box === last ? box.rowTop - ARROW : box.rowTop;
    const middle = (from.rowBottom + end) / 2;
    d += `C${from.x} ${middle} ${x} ${middle} ${x} ${end}V${box === last ? last.y - ARROW : box.rowBottom}`;
  });
  return svg(
    `g.edge${isView ? ".view" : ""}${isFlag ? ".control" : ""}`,
    null,
    svg("path", { d }),
    headDown(entry, last.y),
  );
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

/** A figure has a width, a height and its `parts`. `labels` collects the element of each step. */
function graphFigure(nodes, labels) {
  const figures = new Map(nodes.map((node) => [node, nodeFigure(node, labels)]));
  const { boxes, edges, width, height } = layOut(nodes, (node) => figures.get(node));
  const placed = [...boxes.values()].map(({ x, y, width, parts }) =>
    svg("g", moved(x - width / 2, y), parts),
  );
  return { width, height, parts: [drawEdges(edges), placed] };
}

function nodeFigure(node, labels) {
  const size = labelSize(node);
  const inside = node.regions && regionsFigure(node, size.width, labels);
  const width = inside?.width ?? size.width;
  const label = drawLabel(node, { ...size, width });
  if (node.step) labels.set(node.origin, label);
  if (!inside) return { ...size, parts: label };
  const height = size.height + inside.height;
  const frame = svg("rect.frame", { width, height, rx: 7 });
  const group = {
    role: "group",
    "aria-label": `${isLoop(node) ? "Loop" : "Branch"} at step ${node.index + 1}`,
  };
  return {
    width,
    height,
    parts: svg("g", group, frame, label, svg("g", moved(0, size.height), inside.parts)),
  };
}

function drawRegion({ caption, empty, graph }, { x, y, width, height }) {
  const isEmpty = !graph.height;
  return svg(
    "g.region",
    { ...moved(x, y), role: "group", "aria-label": caption },
    svg("rect.ground", { width, height, rx: 5 }),
    svg("text.caption", { x: PAD, y: 14 }, caption),
    isEmpty && svg("text.small", { x: width / 2, y: CAPTION + 13 }, empty),
    svg("g", moved((width - graph.width) / 2, CAPTION), graph.parts),
  );
}

/** A branch's regions stand side by side. A loop's body is below its condition, and leads back. */
function regionsFigure(node, leastWidth, labels) {
  const regions = node.regions.map(({ caption, empty, nodes }) => {
    const graph = graphFigure(nodes, labels);
    const longest = Math.max(caption.length, nodes.length ? 0 : empty.length);
    const width = Math.max(graph.width, longest * SMALL_CHARACTER + 2 * PAD);
    return { caption, empty, graph, width, height: CAPTION + Math.max(graph.height, LINE + PAD) };
  });
  const [first, second] = regions;
  if (!isLoop(node)) {
    const spare = Math.max(leastWidth - first.width - second.width - 3 * PAD, 0) / 2;
    const height = Math.max(first.height, second.height);
    const left = { x: PAD, y: PAD, width: first.width + spare, height };
    const right = { x: left.width + 2 * PAD, y: PAD, width: second.width + spare, height };
    const parts = [drawRegion(first, left), drawRegion(second, right)];
    return { width: right.x + right.width + PAD, height: height + 2 * PAD, parts };
  }
  const width = Math.max(first.width, second.width, leastWidth - 2 * PAD - BACK_LANE);
  const upper = { x: PAD, y: PAD, width, height: first.height };
  const lower = { x: PAD, y: PAD + first.height + BETWEEN, width, height: second.height };
  const [middle, side, bottom, top] = [
    PAD + width / 2,
    PAD + width,
    lower.y + lower.height,
    PAD + 12,
  ];
  const down = `M${middle} ${lower.y - BETWEEN}V${lower.y - ARROW}`;
  const back = `M${side} ${bottom - 12}h7q5 0 5 -5V${top + 5}q0 -5 -5 -5h-1`;
  const arrows = svg(
    "g.edge.control.again",
    null,
    svg("path", { d: down }),
    headDown(middle, lower.y),
    svg("path", { d: back }),
    svg("path.head", { d: `M${side} ${top}l${ARROW} -3.5v7z` }),
  );
  const parts = [drawRegion(first, upper), drawRegion(second, lower), arrows];
  return { width: side + BACK_LANE + PAD, height: bottom + PAD, parts };
}

/** Gives the picture, and the element of each step. */
export function drawGraph(label, nodes, choose) {
  const labels = new Map();
  const { width, height, parts } = graphFigure(nested(nodes), labels);
  const inOrder = [...labels.keys()].sort((a, b) => a.index - b.index);
  const steps = new Map(inOrder.map((node) => [node, labels.get(node)]));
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
  const picture = svg("svg.graph", { ...size, role: "group", "aria-label": label }, parts);
  picture.style.minWidth = `${0.75 * width}px`; // any smaller, and it scrolls instead
  return { picture, steps };
}
