// A plan before and after fusion, side by side, with the details of the chosen step.

import { code, facts, fill, h, muted, problem, tag } from "./dom.js";
import { absorbed, flowOf, isBoxing, MOST_STEPS, operand, titleOf } from "./flow.js";
import { bytes, counted, pinned } from "./format.js";
import { drawGraph } from "./graph.js";
import { source } from "./snippet.js";

function tensors(texts, labels) {
  const values = texts.map(operand).filter(({ spec }) => spec);
  const line = ({ name, spec }) => h("div", null, code(`${titleOf(name, labels)}: ${spec}`));
  return values.length > 0 && values.map(line);
}

function stepDetails(plan, { index, step, sbp, outer }, when, labels) {
  const constants = step.inputs.filter((text) => !operand(text).spec);
  const text = step.source ?? plan.steps[step.same_source_as]?.source;
  const candidates = (step.candidates ?? []).toSorted((a, b) => b.chosen - a.chosen);
  const verdicts = candidates.map(({ kernel, chosen, reason }) =>
    h("li", null, tag(kernel, chosen ? "accent" : "plain"), h("span.muted", null, reason)),
  );
  return [
    h(
      "div.spread",
      null,
      h("h2", null, `Step ${index + 1}: ${step.op}`),
      h("span.muted", null, when),
    ),
    facts([
      ["kernel", [code(pinned(step.kernel, step.kernel_version)), ` on ${step.device}`]],
      ["inside", outer && `${step.region} of step ${outer.index + 1}: ${outer.step.op}`],
      ["reads", tensors(step.inputs, labels)],
      ["constants", constants.length > 0 && code(constants.join(", "))],
      ["writes", tensors(step.outputs, labels)],
      ["lies as", sbp ? code(sbp) : null],
      ["workers", step.workers?.join(", ")],
      ["moves", isBoxing(step) && bytes(step.bytes_moved)],
    ]),
    verdicts.length > 0 && [h("h3", null, "Why this kernel"), h("ul.verdicts", null, verdicts)],
    !isBoxing(step) && [
      h("h3", null, "Source"),
      text ? source(text) : muted("This step has no generated source."),
    ],
  ];
}

/** `before` is an error if there is no plan without fusion. */
export function planView(before, after, labels) {
  const details = h("section.card.step", { "aria-label": "The chosen step" });
  const sides = [
    ["Before fusion", before],
    ["After fusion", after],
  ].map(([title, plan]) => {
    if (plan instanceof Error) return { title, plan, nodes: [], steps: new Map() };
    const nodes = flowOf(plan, labels);
    return { title, plan, nodes, ...drawGraph(title, nodes, choose) };
  });
  const groups = absorbed(sides[0].nodes, sides[1].nodes);

  function choose(chosen, { reveal }) {
    const isKin = (node) => groups.get(chosen)?.has(node) || groups.get(node)?.has(chosen) || false;
    for (const { title, plan, steps } of sides) {
      for (const [node, element] of steps) {
        element.setAttribute("aria-pressed", node === chosen);
        element.classList.toggle("kin", isKin(node));
      }
      if (steps.has(chosen)) fill(details, stepDetails(plan, chosen, title.toLowerCase(), labels));
    }
    // Generated code begins with helpers, and what is particular to the step comes last.
    requestAnimationFrame(() => details.querySelector("pre")?.scrollTo(0, Number.MAX_SAFE_INTEGER));
    if (reveal) details.scrollIntoView({ block: "nearest" });
  }

  const byWork = [...groups.keys()].toSorted((a, b) => b.step.ops.length - a.step.ops.length);
  if (byWork.length) choose(byWork[0], { reveal: false });
  else fill(details, muted("This call needs no step."));

  const isLeftToNumPy = ({ ops, kernel }) => ops.length < 2 && ["numpy", "view"].includes(kernel);
  const fusesNothing = after.steps.length > 1 && after.steps.every(isLeftToNumPy);
  const labelled = (guard) =>
    guard.replace(/^\S+(?= is )/, (name) => titleOf(`${name}/out`, labels));
  const isDrawn = (selector) => sides.some(({ picture }) => picture?.querySelector(selector));
  const notes = [
    ...after.notes,
    after.batching.note,
    after.guards.length > 0 && `Guards: ${after.guards.map(labelled).join("; ")}.`,
    isDrawn(".edge.control:not(.again)") && "A coloured edge into a branch carries its flag.",
    after.steps.some(({ op }) => op === "replanned") &&
      "A replanned step has shapes that depend on data, so it is planned while the call runs.",
    fusesNothing && "Nothing was fused. A small call is left to NumPy, so larger shapes may fuse.",
    after.tasks && "A step's shapes are those of its first worker's share.",
    isDrawn(".edge.view") && "A dashed edge carries a view, such as a slice or a transpose.",
  ];
  return [
    h("div.plan", null, sides.map(figure), details),
    h(
      "ul.notes",
      null,
      notes.map((note) => note && h("li", null, note)),
    ),
  ];
}

function figure({ title, plan, picture }) {
  if (!picture) return h("section.card", null, h("h2", null, title), problem(plan));
  const total = `${counted(plan.steps.length, "step")} · peak ${bytes(plan.peak_bytes)}`;
  const moved = plan.steps.reduce((sum, step) => sum + (step.bytes_moved ?? 0), 0);
  return h(
    "section.card.figure",
    null,
    h("div.spread", null, h("h2", null, title), h("span.muted", null, total)),
    plan.tasks > 0 && muted(`${counted(plan.tasks, "task")} · ${bytes(moved)} moved`),
    plan.steps.length > MOST_STEPS && muted(`The first ${MOST_STEPS} steps are drawn.`),
    h("div.canvas", null, picture),
  );
}
