// The fields for one tensor or one attribute, and what they mean in a request.

import { Refusal } from "./api.js";
import { h, select } from "./dom.js";
import { counted } from "./format.js";
import * as json from "./json.js";
import { parse } from "./literal.js";
import { asText, elements, flattened, isInexact, randomData, sizeOf } from "./tensor.js";

const MOST_RANDOM_ELEMENTS = 2 ** 20;
const LONGEST_IN_ADDRESS = 80;
const TYPING = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
const FORM_OF_VALUES = "Write numbers such as `1, 2, 3` or `[[1, 2], [3, 4]]`.";
const FORM_OF_SHAPE = "A shape is whole numbers, such as `2, 3`. A scalar's is `[]`.";

/** What is wrong with the text in a control. */
export class Mistake extends Refusal {
  constructor(control, detail) {
    super(`Check ${control.ariaLabel}`, detail);
    this.control = control;
  }
}

/** Blames the control for what `read` throws. */
function checked(control, advice, read) {
  try {
    return read();
  } catch (error) {
    throw new Mistake(control, `${error.message} ${advice}`.trim());
  }
}

/** Undefined if the text is no shape. */
function lengthsOf(text) {
  const parts = text.split(/[\s,x×*()[\]]+/).filter(Boolean);
  const isShape = text.trim() && parts.every((part) => /^\d{1,15}$/.test(part));
  return isShape ? parts.map(Number) : undefined;
}

const shapeText = (shape) => shape.join(", ") || "[]";
const isReference = (value) => value?.constructor === Object && !value.complex;

function attempt(work) {
  try {
    return work();
  } catch {
    return undefined; // a run will say why
  }
}

/** The texts of the three controls, for a tensor as a request writes it. */
function textsOf(given, operand) {
  if (given === undefined || given === null)
    return { dtype: operand.dtype ?? "float32", shape: "", values: "" };
  if (!given.dtype) return { dtype: "", shape: "", values: json.stringify(given) };
  return {
    dtype: given.dtype,
    shape: shapeText(given.shape),
    values: given.data ? asText(given) : "",
  };
}

/** The same for a tensor in an address: `float32[2,3]`, or values that have no dtype. */
function textsAt(address, dtypes) {
  const [, dtype, shape] = address.match(/^(\w+)(?:\[(.*)\])?$/s) ?? [];
  if (!dtypes.includes(dtype)) return { dtype: "", shape: "", values: address };
  if (shape === undefined) return { dtype, shape: "" };
  const lengths = lengthsOf(`[${shape}]`);
  return { dtype, shape: lengths ? shapeText(lengths) : shape };
}

/** It starts from `address` and `typed`, if a draft has those, and else from `given`. The `sample`
 * has values, which stand until the user types others or they no longer fit. */
export function tensorField({ label, operand, dtypes }, { given, sample, address, typed }) {
  const start = address === undefined ? textsOf(given, operand) : textsAt(address, dtypes);
  const example = textsOf(sample, operand);
  const named = (part) => ({ "aria-label": `${label} ${part}`, ...TYPING });
  const dtype = select(
    { "aria-label": `${label} dtype` },
    [["", "untyped"], ...dtypes],
    start.dtype,
  );
  const shape = h("input", {
    ...named("shape"),
    placeholder: operand.arity === "optional" ? "absent" : "shape",
    value: start.shape,
  });
  const values = h("textarea", { ...named("values"), rows: 1, enterkeyhint: "go" });

  const written = () => flattened(parse(values.value));
  function exampleValues() {
    if (!dtype.value) return example.values;
    const isAlike = example.values && `${lengthsOf(shape.value)}` === `${lengthsOf(example.shape)}`;
    const fits =
      isAlike && attempt(() => elements(dtype.value, flattened(parse(example.values)).items));
    return fits ? example.values : "";
  }

  values.value = typed ?? start.values ?? exampleValues();
  let isTyped = values.value !== "" && values.value !== example.values;
  /** A shape that the user chose, which a flat list of values fills. */
  let asked =
    start.shape !== textsOf(given, operand).shape &&
    !(attempt(written)?.shape.length > 1) &&
    lengthsOf(start.shape);

  function followValues() {
    isTyped = true;
    const found = values.value.trim() && attempt(written);
    if (!found) return;
    const fillsAsked = asked && found.shape.length < 2 && sizeOf(asked) === found.items.length;
    shape.value = shapeText(fillsAsked ? asked : found.shape);
  }

  function followSpec() {
    if (!isTyped) values.value = exampleValues();
  }

  function describe() {
    const lengths = dtype.value && !operand.header_only && lengthsOf(shape.value);
    shape.disabled = !dtype.value;
    values.placeholder = lengths ? counted(sizeOf(lengths), "random value") : "values";
  }

  shape.addEventListener("input", () => (asked = lengthsOf(shape.value)));
  for (const control of [dtype, shape]) control.addEventListener("input", followSpec);
  values.addEventListener("input", followValues);
  values.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    values.form.requestSubmit();
  });
  const element = h(
    "div.tensor",
    { oninput: describe },
    h("code.name", null, label),
    dtype,
    shape,
    values,
  );
  describe();

  function random(spec) {
    if (sizeOf(spec.shape) > MOST_RANDOM_ELEMENTS) {
      const most = counted(MOST_RANDOM_ELEMENTS, "value");
      throw new Mistake(shape, `The page makes up at most ${most} for a run. Explain needs none.`);
    }
    const mayIndex = !isInexact(example.dtype);
    return randomData(label, spec.dtype, sizeOf(spec.shape), { mayIndex });
  }

  /** As a request writes it, and undefined if the row is empty. With `invent`, it has values. */
  function read({ invent }) {
    const lengths = dtype.value ? lengthsOf(shape.value) : undefined;
    if (dtype.value && shape.value.trim() && !lengths) throw new Mistake(shape, FORM_OF_SHAPE);
    if (!values.value.trim()) {
      const spec = lengths && { dtype: dtype.value, shape: lengths };
      return spec && invent && !operand.header_only ? { ...spec, data: random(spec) } : spec;
    }
    const value = checked(values, FORM_OF_VALUES, () => parse(values.value));
    if (value === null || isReference(value)) return value ?? undefined;
    const { items, shape: nesting } = checked(values, FORM_OF_VALUES, () => flattened(value));
    // A request has no way to write a list of complex numbers with no dtype.
    const kind =
      dtype.value || (nesting.length && items.some((each) => each.complex) && "complex128");
    if (!kind) return value;
    if (lengths && sizeOf(lengths) !== items.length) {
      const takes = `This shape takes ${counted(sizeOf(lengths), "value")}, not ${items.length}.`;
      throw new Mistake(shape, `${takes} Clear the values to get random ones.`);
    }
    return {
      dtype: kind,
      shape: lengths ?? nesting,
      data: checked(values, "", () => elements(kind, items)),
    };
  }

  function draft() {
    const typed = values.value;
    if (!dtype.value) return { address: typed.length > LONGEST_IN_ADDRESS ? "" : typed, typed };
    const lengths = lengthsOf(shape.value)?.join(",") ?? shape.value;
    return { address: shape.value.trim() ? `${dtype.value}[${lengths}]` : dtype.value, typed };
  }

  const isRandom = () => !operand.header_only && !values.value.trim();
  return { label, operand, element, read, draft, isRandom };
}

function formOf(type) {
  if (/^Bool/.test(type)) return "Write `true` or `false`.";
  return "Write a value such as `2`, `0.5`, `[0, 1]` or `None`.";
}

/** `address` is its text in a draft. */
export function attributeField({ name, type, required, default: fallback }, given, address) {
  const input = h("input", {
    ...TYPING,
    "aria-label": name,
    placeholder: required ? "required" : json.stringify(fallback),
    value: address ?? (given === undefined ? null : json.stringify(given)),
  });

  function read() {
    const text = input.value.trim();
    if (!text && required) throw new Mistake(input, `It is required, and its type is \`${type}\`.`);
    if (!text) return undefined;
    const isWord = /^(Str|DType)/.test(type) && !/^(".*"|'.*'|null|None)$/.test(text);
    if (isWord) return type.startsWith("DType") ? text.replace(/^\w+\./, "") : text;
    return checked(input, formOf(type), () => parse(text));
  }

  const draft = () => (input.value || given !== undefined ? input.value : null);
  const caption = h("span", null, h("code.name", null, name), ` ${type}`);
  return { name, element: h("label.field", null, caption, input), read, draft };
}
