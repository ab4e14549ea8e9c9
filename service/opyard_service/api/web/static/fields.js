// The fields for one tensor or one attribute, and what they mean in a request.

import { Refusal } from "./api.js";
import { h, select } from "./dom.js";
import * as json from "./json.js";

const MAX_RANDOM_ELEMENTS = 2 ** 20;
const TYPING = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

const mistake = (label, detail) => new Refusal(`Check ${label}`, detail);

function parsed(label, text) {
  try {
    return json.parse(text);
  } catch (error) {
    throw mistake(label, `Its values are not JSON: ${error.message}`);
  }
}

/** JSON's `-0` is an integer, which has no sign. */
function withSignedZeros(data) {
  if (Array.isArray(data)) return data.map(withSignedZeros);
  return data?.text === "-0" ? new json.Numeral("-0.0") : data;
}

function lengths(label, text) {
  const parts = text.split(/[\s,x×()[\]]+/).filter(Boolean);
  if (!parts.every((part) => /^\d{1,15}$/.test(part))) {
    throw mistake(label, "A shape is whole numbers, such as `2, 3`. A scalar's is `[]`.");
  }
  return parts.map(Number);
}

/** Integers are 0 or 1, which most indices may be. */
function random(label, dtype, shape) {
  const length = shape.reduce((product, n) => product * n, 1);
  if (length > MAX_RANDOM_ELEMENTS) {
    const most = MAX_RANDOM_ELEMENTS.toLocaleString("en");
    throw mistake(label, `The page makes up at most ${most} values for a run. Explain needs none.`);
  }
  const real = () => Math.round(Math.random() * 2000 - 1000) / 1000;
  const draw = () => {
    if (dtype.startsWith("complex")) return [real(), real()];
    if (dtype.includes("float")) return real();
    return dtype === "bool" ? real() > 0 : Number(real() > 0);
  };
  return Array.from({ length }, draw);
}

/** `given` is a tensor as a request writes it. `read` gives undefined if the row is empty. */
export function tensorField(label, operand, given, dtypes) {
  const typed = given?.dtype ? given : { data: given ?? undefined };
  const named = (part) => ({ "aria-label": `${label} ${part}`, ...TYPING });
  const isAbsent = given === undefined || given === null;
  const dtype = select(
    { "aria-label": `${label} dtype` },
    [["", "untyped"], ...dtypes],
    isAbsent ? (operand.dtype ?? "float32") : (typed.dtype ?? ""),
  );
  const shape = h("input", {
    ...named("shape"),
    placeholder: operand.arity === "optional" ? "absent" : "shape",
    value: typed.shape && (typed.shape.join(", ") || "[]"),
  });
  const sample = typed.data === undefined ? "" : json.stringify(typed.data);
  const values = h("input", {
    ...named("values"),
    placeholder: "blank for random values",
    value: sample,
  });

  // The example's values would not fit another shape or dtype.
  const dropSample = () =>
    dtype.value && values.value === sample && typed.dtype && (values.value = "");
  shape.addEventListener("input", dropSample);
  dtype.addEventListener("input", dropSample);
  const followDtype = () => (shape.disabled = !dtype.value);
  dtype.addEventListener("input", followDtype);
  followDtype();

  function read({ invent }) {
    const written = values.value.trim() ? parsed(label, values.value) : undefined;
    const data = /float|complex/.test(dtype.value) ? withSignedZeros(written) : written;
    if (!dtype.value) return data;
    if (!shape.value.trim()) return data === undefined ? undefined : { dtype: dtype.value, data };
    const spec = { dtype: dtype.value, shape: lengths(label, shape.value) };
    if (data !== undefined) return { ...spec, data };
    return invent && !operand.header_only
      ? { ...spec, data: random(label, spec.dtype, spec.shape) }
      : spec;
  }

  const element = h("div.tensor", null, h("code.name", null, label), dtype, shape, values);
  return { label, operand, element, read };
}

export function attributeField({ name, type, required, default: fallback }, given) {
  const input = h("input", {
    ...TYPING,
    "aria-label": name,
    placeholder: required ? "required" : json.stringify(fallback),
    value: given === undefined ? null : json.stringify(given),
  });

  function read() {
    const text = input.value.trim();
    if (!text) return undefined;
    const isWord = /^(Str|DType)/.test(type) && !/^(".*"|null)$/.test(text);
    return isWord ? text : parsed(name, text);
  }

  const caption = h("span", null, h("code.name", null, name), ` ${type}`);
  return { name, element: h("label.field", null, caption, input), read };
}
