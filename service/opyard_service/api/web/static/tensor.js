// A tensor as JSON has one: a dtype, a shape, and flat data. An element is a number, a bool,
// a word such as "NaN", or a complex number's pair.

import { Numeral, stringify } from "./json.js";

const NON_FINITE = ["NaN", "Infinity", "-Infinity"];
/** The least magnitude that rounds to infinity. */
const OVERFLOW = {
  float16: 2 ** 16 - 2 ** 4,
  bfloat16: 2 ** 128 - 2 ** 119,
  float32: 2 ** 128 - 2 ** 103,
  complex64: 2 ** 128 - 2 ** 103,
};

export const sizeOf = (shape) => shape.reduce((product, n) => product * Number(n), 1);
export const isComplex = (dtype) => dtype.startsWith("complex");
export const isInexact = (dtype) => /float|complex/.test(dtype);

/** With the server's digits, which are exact as a float64. */
export function shown(element) {
  if (!Array.isArray(element)) return `${element}`.replace(/\.0$/, "");
  const [real, imaginary] = element.map(shown);
  return `${real}${imaginary.startsWith("-") ? "" : "+"}${imaginary}j`;
}

export function chunks(items, length) {
  const count = items.length / length;
  return Array.from({ length: count }, (_, at) => items.slice(at * length, (at + 1) * length));
}

/** As nested lists, which the form reads back. */
export function asText({ shape, data }) {
  if (!data.length) return "[]";
  const lists = (items, n) => chunks(items, Number(n)).map((each) => `[${each.join(", ")}]`);
  return shape.reduceRight(lists, data.map(shown))[0];
}

/** The shape of nested lists, and what is in them. */
export function flattened(value) {
  const shape = [];
  let items = [value];
  while (items.some(Array.isArray)) {
    const { length } = items.find(Array.isArray);
    if (!items.every((each) => Array.isArray(each) && each.length === length))
      throw new RangeError("Its rows differ in length.");
    shape.push(length);
    items = items.flat();
  }
  const isNumber = (each) =>
    each instanceof Numeral ||
    typeof each === "boolean" ||
    NON_FINITE.includes(each) ||
    Array.isArray(each?.complex);
  const other = items.find((each) => !isNumber(each));
  if (other !== undefined) throw new RangeError(`\`${stringify(other)}\` is not a number.`);
  return { shape, items };
}

function fits(dtype, item) {
  if (item.complex) return false;
  if (typeof item === "boolean") return true;
  if (!(item instanceof Numeral)) return isInexact(dtype);
  const number = Number(item.text);
  if (isInexact(dtype)) return Math.abs(number) < (OVERFLOW[dtype] ?? Infinity);
  if (!Number.isInteger(number)) return false;
  const whole = BigInt(/^-?\d+$/.test(item.text) ? item.text : number);
  const bits = dtype === "bool" ? 1 : Number(dtype.match(/\d+/)[0]);
  return whole === (dtype.startsWith("int") ? BigInt.asIntN : BigInt.asUintN)(bits, whole);
}

/** Each of `flattened`'s items as an element of the dtype. */
export function elements(dtype, items) {
  const real = (item) => {
    if (!fits(dtype, item))
      throw new RangeError(`\`${shown(item.complex ?? item)}\` does not fit in ${dtype}.`);
    // JSON's `-0` is an integer, which has no sign.
    return item.text === "-0" && isInexact(dtype) ? new Numeral("-0.0") : item;
  };
  const pair = (item) => (item.complex ?? [item, new Numeral("0")]).map(real);
  return items.map(isComplex(dtype) ? pair : real);
}

/** The same for the same seed, so that a run can be repeated from its address. Floats lie between
 * -1 and 1, and are exact in every dtype. Integers that may be indices are 0 or 1. */
export function randomData(seed, dtype, size, { mayIndex }) {
  let state = [...seed].reduce((hash, each) => Math.imul(hash, 31) + each.codePointAt(0), 17);
  const below = (limit) => {
    state = (state + 0x9e3779b9) | 0;
    let mixed = Math.imul(state ^ (state >>> 16), 0x85ebca6b);
    mixed = Math.imul(mixed ^ (mixed >>> 13), 0xc2b2ae35);
    return ((mixed ^ (mixed >>> 16)) >>> 0) % limit;
  };
  const real = () => (below(129) - 64) / 64;
  const draw = () => {
    if (isComplex(dtype)) return [real(), real()];
    if (isInexact(dtype)) return real();
    if (dtype === "bool") return below(2) > 0;
    return mayIndex ? below(2) : below(9) + 1;
  };
  return Array.from({ length: size }, draw);
}
