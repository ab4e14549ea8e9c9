// Nests a plan's flat graph. A loop or a branch holds two regions, and each is a graph of its own.
// An edge from outside ends at the loop, and a port in the region stands for what it brings.

/** For each op, its regions by the plan's names. `exit` is what one gives, and `empty` is shown if
 * that takes no step. */
const REGIONS = {
  while_loop: {
    condition: { caption: "condition", exit: "go on?", empty: "a flag in the state" },
    body: { caption: "body, while that is true", exit: "next state", empty: "no step" },
  },
  cond: {
    if_true: { caption: "if true", exit: "result", empty: "no step" },
    if_false: { caption: "if false", exit: "result", empty: "no step" },
  },
};

const STATE = { title: "state" };

export const isLoop = ({ step }) => step.op === "while_loop";

const isWithin = (node, outer) => node === outer || (node.outer && isWithin(node.outer, outer));

function distinct(reads) {
  const isSame = (a, b) => a.node === b.node && a.isView === b.isView;
  return reads.filter((read, at) => reads.findIndex((each) => isSame(each, read)) === at);
}

/** Gives the outermost nodes, in an order that edges follow. Each has the flat node as its
 * `origin`, and one that holds others has `regions`. */
export function nested(flat) {
  const members = Map.groupBy(flat, ({ outer }) => outer);

  /** What a node reads, with all that is inside it. */
  function needs(node) {
    const reads = [...node.reads, ...(members.get(node) ?? []).flatMap(needs)];
    return reads.filter((read) => !isWithin(read.node, node));
  }

  function graphOf(own, { outer, exit }) {
    const [nodes, drawn, ports] = [[], new Map(), new Map()];
    const add = (node) => (nodes.push(node), node);
    const owned = new Set(own);
    const holderOf = (node) => node && (owned.has(node) ? node : holderOf(node.outer));

    function edge({ node, isView, isState }) {
      const holder = holderOf(node);
      const source = isState ? STATE : node;
      if (!holder && !ports.has(source)) ports.set(source, add(port(source)));
      return { node: holder ? nodeOf(holder) : ports.get(source), isView: isView && !isState };
    }

    function nodeOf(origin) {
      if (!drawn.has(origin)) {
        const flag = origin.step?.op === "cond" && origin.reads[0];
        const reads = distinct(
          needs(origin).map((read) => ({ ...edge(read), isFlag: read === flag })),
        );
        drawn.set(origin, add({ ...origin, origin, reads, regions: regionsOf(origin) }));
      }
      return drawn.get(origin);
    }

    own.forEach(nodeOf);
    const results = outer?.reads.filter(({ node }) => holderOf(node)) ?? [];
    if (results.length) add({ kind: "port", title: exit, reads: distinct(results.map(edge)) });
    return nodes;
  }

  function regionsOf(outer) {
    if (!members.has(outer)) return undefined;
    return Object.entries(REGIONS[outer.step.op]).map(([name, { exit, ...texts }]) => {
      const own = members.get(outer).filter(({ step }) => step.region === name);
      return { ...texts, nodes: graphOf(own, { outer, exit }) };
    });
  }

  return graphOf(members.get(undefined) ?? [], {});
}

function port({ title, step }) {
  const name = title ?? (step.ops.length > 1 ? `${step.ops[0]}…${step.ops.at(-1)}` : step.op);
  return { kind: "port", title: name, reads: [] };
}
