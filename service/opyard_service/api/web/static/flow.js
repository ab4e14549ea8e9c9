// A plan as a graph: a node for each step, input and output, in an order that edges follow.

export const MOST_STEPS = 500;

/** A step names a value as "name: spec", and a constant by its text alone. */
export function operand(text) {
  const at = text.lastIndexOf(": ");
  return at < 0
    ? { name: text, spec: null }
    : { name: text.slice(0, at), spec: text.slice(at + 2) };
}

/** `labels` are the caller's names for in0, in1 and so on. */
export const titleOf = (name, labels) =>
  labels[name.match(/^in(\d+)\/out$/)?.[1]] ?? name.replace(/\/out$/, "");

/** A boxing's specs go on to say how the value lies: "float32[8] S(0) on [0, 1]". */
export const isBoxing = (step) => step?.op === "boxing";

/** `plan` is the reply of the route `dataflow`. A step in a loop or a branch has that as `outer`. */
export function flowOf(plan, labels) {
  const nodes = [];
  const add = (node) => (nodes.push(node), node);
  const made = { input: new Map(), step: new Map() };
  const isDrawn = (source) => source.kind === "input" || source.at < MOST_STEPS;
  const edges = (sources) =>
    sources
      .filter(isDrawn)
      .map((each) => ({ node: nodeOf(each), isView: each.is_view, isState: each.is_state }));

  function input(at) {
    const { name, spec } = operand(plan.inputs[at]);
    return { kind: "input", title: titleOf(name, labels), spec, reads: [], makes: [] };
  }

  function step(index) {
    const step = plan.steps[index];
    const outputs = step.outputs.map(operand);
    // The step that joins the parts gives its result the name that the boxing's has.
    const makes = outputs.map(({ name }) => (isBoxing(step) ? `boxing ${name}` : name));
    const [spec, sbp] = [outputs[0]?.spec, plan.sbp?.[outputs[0]?.name]];
    return { kind: "step", index, step, spec, sbp, reads: edges(plan.reads[index]), makes };
  }

  function nodeOf({ kind, at }) {
    if (!made[kind].has(at)) made[kind].set(at, add({ input, step }[kind](at)));
    return made[kind].get(at);
  }

  const open = []; // the latest step at each depth
  plan.steps.slice(0, MOST_STEPS).forEach(({ depth }, at) => {
    open[depth] = nodeOf({ kind: "step", at });
    open[depth].outer = open[depth - 1];
  });
  for (const [title, sources] of Object.entries(plan.outputs)) {
    if (sources.some(isDrawn)) add({ kind: "output", title, reads: edges(sources), makes: [] });
  }
  return nodes;
}

/** For each step after fusion, the steps before it whose work it does. */
export function absorbed(before, after) {
  const makers = new Map(before.flatMap((node) => node.makes.map((name) => [name, node])));
  const kept = new Set(after.flatMap(({ makes }) => makes));
  const isInner = (node) => node.kind === "step" && !node.makes.some((name) => kept.has(name));
  const groups = new Map();
  for (const node of after.filter(({ kind }) => kind === "step")) {
    const members = new Set(node.makes.map((name) => makers.get(name)).filter(Boolean));
    for (const { reads } of members)
      for (const read of reads) if (isInner(read.node)) members.add(read.node);
    groups.set(node, members);
  }
  return groups;
}
