// Quantities as people read them.

/** To three digits, or to a whole number if that has more. */
export const rounded = (value) => (value < 100 ? Number(value.toPrecision(3)) : Math.round(value));

function scaled(value, units, step) {
  let at = 0;
  for (; value >= step && at < units.length - 1; at++) value /= step;
  return `${rounded(value)} ${units[at]}`;
}

export const bytes = (count) => scaled(Number(count), ["B", "KiB", "MiB", "GiB", "TiB"], 1024);
export const seconds = (time) =>
  time < 0 ? `−${seconds(-time)}` : scaled(Number(time) * 1e9, ["ns", "µs", "ms", "s"], 1000);
export const counted = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const moment = (stamp) => stamp.replace("T", " ").replace("Z", " UTC");
export const spec = ({ dtype, shape }) => `${dtype}[${shape.join(",")}]`;
export const pinned = (name, version) => (version ? `${name}@${version}` : name);
