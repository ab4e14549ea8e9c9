// Places a graph in rows, top to bottom. An edge that skips rows gets a lane between the boxes,
// which all the readers of one value share.

const GAP = 22;
const LANE_GAP = 14;
const ROW_GAP = 24;
const MARGIN = 6;
const SWEEPS = 6;

const mean = (numbers) => numbers.reduce((sum, n) => sum + n, 0) / numbers.length;

function rowsOf(nodes) {
  const rows = new Map();
  for (const node of nodes) {
    const above = node.reads.map((read) => rows.get(read.node) + 1);
    rows.set(node, Math.max(0, ...above));
  }
  // Whatever can wait moves down to just above its first reader, which keeps edges short.
  const latest = new Map();
  for (const node of nodes.toReversed()) {
    if (latest.has(node)) rows.set(node, latest.get(node));
    for (const { node: read } of node.reads) {
      latest.set(read, Math.min(latest.get(read) ?? Infinity, rows.get(node) - 1));
    }
  }
  return rows;
}

/** As near to the wanted centres as order and spacing allow, by pooling the boxes that collide. */
function spread(row, wanted) {
  const pools = [];
  let offset = 0;
  row.forEach((box, at) => {
    const left = row[at - 1];
    if (left) offset += (left.width + box.width) / 2 + (left.node && box.node ? GAP : LANE_GAP);
    box.offset = offset;
    const weight = box.node && !isSource(box) ? 1 : 0.02; // lanes and inputs give way to steps
    let pool = { boxes: [box], weight, sum: weight * (wanted.get(box) - offset) };
    while (pools.length && pools.at(-1).sum / pools.at(-1).weight > pool.sum / pool.weight) {
      const last = pools.pop();
      pool = {
        boxes: [...last.boxes, ...pool.boxes],
        weight: last.weight + pool.weight,
        sum: last.sum + pool.sum,
      };
    }
    pools.push(pool);
  });
  for (const { boxes, sum, weight } of pools)
    for (const box of boxes) box.x = sum / weight + box.offset;
}

const isSource = (box) => !box.above.length;

/** Inputs follow their readers, and not the other way round, so that a chain stays straight. */
function pull(box, neighbours) {
  const steps = neighbours.filter((each) => !isSource(each));
  const leaders = steps.length ? steps : neighbours;
  return leaders.length ? mean(leaders.map(({ x }) => x)) : box.x;
}

function settle(rows, side, { reorder }) {
  for (const row of rows) {
    const wanted = new Map(row.map((box) => [box, pull(box, box[side])]));
    if (reorder) row.sort((a, b) => wanted.get(a) - wanted.get(b));
    spread(row, wanted);
  }
}

/** `sizeOf(node)` gives a width and a height. A box's x is its centre, and its y is its top. */
export function layOut(nodes, sizeOf) {
  const levels = rowsOf(nodes);
  const rows = [];
  const place = (level, size) => {
    const box = { x: 0, ...size, above: [], below: [] };
    (rows[level] ??= []).push(box);
    return box;
  };
  const join = (from, to) => (from.below.push(to), to.above.push(from));
  const boxes = new Map(
    nodes.map((node) => [node, place(levels.get(node), { node, ...sizeOf(node) })]),
  );
  const trails = new Map(nodes.map((node) => [node, [boxes.get(node)]]));

  const edges = nodes.flatMap((node) =>
    node.reads.map((read) => {
      const [trail, start] = [trails.get(read.node), levels.get(read.node)];
      const span = levels.get(node) - start;
      while (trail.length < span) {
        const lane = place(start + trail.length, { width: 0, height: 0 });
        join(trail.at(-1), lane);
        trail.push(lane);
      }
      join(trail[span - 1], boxes.get(node));
      return { ...read, reader: node, path: [...trail.slice(0, span), boxes.get(node)] };
    }),
  );

  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    const how = { reorder: sweep < SWEEPS / 2 };
    settle(rows, "above", how);
    settle(rows.toReversed(), "below", how);
  }

  const all = rows.flat();
  const left = all.reduce((least, box) => Math.min(least, box.x - box.width / 2), Infinity);
  let [top, width] = [MARGIN, 0];
  for (const row of rows) {
    const height = Math.max(...row.map((box) => box.height));
    for (const box of row) {
      box.x += MARGIN - left;
      box.y = top + (height - box.height) / 2;
      [box.rowTop, box.rowBottom] = [top, top + height];
      width = Math.max(width, box.x + box.width / 2 + MARGIN);
    }
    top += height + ROW_GAP;
  }
  return { boxes, edges, width, height: Math.max(top - ROW_GAP + MARGIN, 0) };
}
