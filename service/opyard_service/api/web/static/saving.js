// Files for the user to keep.

import { h } from "./dom.js";
import { chunks, isComplex, shown } from "./tensor.js";

const NPY_MAGIC = [0x93, ...new TextEncoder().encode("NUMPY"), 1, 0];
const NPY_ALIGNMENT = 64;
const RELEASE_SECONDS = 60;

export function save(name, ...parts) {
  const href = URL.createObjectURL(new Blob(parts, { type: "application/octet-stream" }));
  h("a", { href, download: name.replace(/[^\w.@-]+/g, "_") }).click();
  setTimeout(() => URL.revokeObjectURL(href), RELEASE_SECONDS * 1000);
}

/** A line for each index of the axes before the last. A vector is one column, as NumPy saves it. */
export function csv({ shape, data }) {
  const rows = data.length
    ? chunks(data.map(shown), shape.length > 1 ? Number(shape.at(-1)) : 1)
    : [];
  return [rows.map((row) => `${row.join(",")}\n`).join("")];
}

/** The format has no bfloat16, and float32 holds each of its values. */
export const npyDtype = (dtype) => (dtype === "bfloat16" ? "float32" : dtype);

export function npy({ dtype, shape, data }) {
  const [, kind, bits = 8] = npyDtype(dtype).match(/^(.)[a-z]+(\d+)?$/);
  const numbers = isComplex(dtype) ? data.flat() : data;
  const width = bits / (isComplex(dtype) ? 16 : 8);
  const isBig = "iu".includes(kind) && width === 8;
  const type = { b: "Uint", u: "Uint", i: "Int", f: "Float", c: "Float" }[kind];
  const setter = `set${isBig ? "Big" : ""}${type}${width * 8}`;
  const body = new DataView(new ArrayBuffer(numbers.length * width));
  numbers.forEach((each, at) =>
    body[setter](at * width, isBig ? BigInt(`${each}`) : Number(each), true),
  );

  const lengths = shape.map((n) => `${n},`).join("");
  const fields = `{'descr': '<${kind}${bits / 8}', 'fortran_order': False, 'shape': (${lengths})}`;
  const before = NPY_MAGIC.length + 2;
  const length = Math.ceil((before + fields.length + 1) / NPY_ALIGNMENT) * NPY_ALIGNMENT - before;
  const start = Uint8Array.of(...NPY_MAGIC, length % 256, length >> 8);
  return [start, `${fields.padEnd(length - 1)}\n`, body];
}
