// The form for a call, made from the op's schema and filled in from an example.

import { h, select } from "./dom.js";
import { attributeField, tensorField } from "./fields.js";

/** The example's arguments by name. */
function bound(op, { args, kwargs }) {
  const names = [...op.inputs, ...op.attributes].map(({ name }) => name);
  return new Map([...args.map((value, at) => [names[at], value]), ...Object.entries(kwargs)]);
}

function inputGroup(operand, given, dtypes) {
  const label = operand.alias ?? operand.name;
  if (operand.arity !== "variadic") {
    const field = tensorField(label, operand, given, dtypes);
    return { operand, fields: [field], element: field.element, read: field.read };
  }
  const fields = [];
  const more = h("button.quiet", { type: "button" }, `Add a tensor to ${label}`);
  const element = h("div.variadic", null, more);
  const add = (tensor) => {
    fields.push(tensorField(`${label}[${fields.length}]`, operand, tensor, dtypes));
    more.before(fields.at(-1).element);
  };
  (given ?? [undefined]).forEach(add);
  more.addEventListener("click", () => {
    add();
    fields.at(-1).element.querySelector("input").focus();
  });
  const read = (how) => fields.map((field) => field.read(how)).filter((each) => each !== undefined);
  return { operand, fields, element, read };
}

function optionFields({ server, op, kernels }) {
  const devices = server.devices.map(({ name }) => name);
  const supposed = devices.some((name) => name.startsWith("cuda"))
    ? []
    : [["cuda", "cuda (explain only)"]];
  const device = select({ "aria-label": "device" }, [
    ["", "default"],
    ...devices,
    ...(server.cluster ? ["cluster"] : []),
    ...supposed,
  ]);
  const pins = [...new Set(kernels.map(({ name }) => name)), ...(op.expander ? ["expansion"] : [])];
  const kernel = select({ "aria-label": "kernel" }, [["", "best match"], ...pins]);
  const [experimental, profile] = [0, 1].map(() => h("input", { type: "checkbox" }));

  function read({ action }) {
    const options = {
      device: device.value,
      kernel: kernel.value,
      experimental: experimental.checked,
      profile: action === "run" && profile.checked,
      suppose: action === "explain" && device.value === "cuda",
    };
    return Object.fromEntries(Object.entries(options).filter(([, value]) => value));
  }

  const lists = [
    h("label.field", null, h("span", null, "device"), device),
    h("label.field", null, h("span", null, "kernel"), kernel),
  ];
  const checks = [
    h("label.check", null, experimental, "Allow experimental kernels"),
    h("label.check", null, profile, "Time each step"),
  ];
  return { lists, checks, read };
}

const isNumber = (value) => value.text !== undefined || value.complex || typeof value !== "object";

export function callForm(subject, example, buttons) {
  const { op, dtypes } = subject;
  const given = bound(op, example ?? { args: [], kwargs: {} });
  const inputs = op.inputs.map((each) => inputGroup(each, given.get(each.name), dtypes));
  const attributes = op.attributes.map((each) => attributeField(each, given.get(each.name)));
  const options = optionFields(subject);
  const captions = ["", "dtype", "shape", "values"].map((text) => h("span", null, text));

  /** With `invent`, a tensor that has no values gets random ones. */
  function read(how) {
    const args = inputs.map((input) => input.read(how) ?? null);
    while (args.at(-1) === null) args.pop();
    const named = attributes.map((field) => [field.name, field.read()]);
    const kwargs = Object.fromEntries(named.filter(([, value]) => value !== undefined));
    return { args, kwargs, options: options.read(how) };
  }

  const filled = () =>
    inputs
      .flatMap(({ fields }) => fields)
      .map((field) => ({ ...field, value: field.read({}) ?? null }))
      .filter(({ value }) => value !== null);

  return {
    read,
    /** A plan numbers the inputs that are not written into it. These are their names. */
    labels: () =>
      filled()
        .filter(({ operand, value }) => !operand.static && !isNumber(value))
        .map(({ label }) => label),
    lacksValues: () =>
      filled().some(
        ({ operand, value }) => value.shape && value.data === undefined && !operand.header_only,
      ),
    element: h(
      "form.card.call",
      { "aria-label": `Call ${op.name}` },
      inputs.length > 0 &&
        h(
          "div.tensors",
          null,
          h("div.tensor.captions", { "aria-hidden": "true" }, captions),
          inputs.map(({ element }) => element),
        ),
      h(
        "div.attributes",
        null,
        attributes.map(({ element }) => element),
        options.lists,
      ),
      h("div.actions", null, buttons, options.checks),
    ),
  };
}
