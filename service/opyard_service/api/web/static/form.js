// The form for a call, made from the op's schema and filled in from a draft or an example.

import { h, select } from "./dom.js";
import { attributeField, tensorField } from "./fields.js";

const MOST_IN_LIST = 256; // of those that an address names

/** The example's arguments by name. */
function bound(op, { args, kwargs } = { args: [], kwargs: {} }) {
  const names = [...op.inputs, ...op.attributes].map(({ name }) => name);
  return new Map([...args.map((value, at) => [names[at], value]), ...Object.entries(kwargs)]);
}

function inputGroup(operand, dtypes, { given, sample, draft }) {
  const name = operand.alias ?? operand.name;
  const addresses = draft.query.getAll(operand.name).slice(0, MOST_IN_LIST);
  const field = (label, from, address) =>
    tensorField({ label, operand, dtypes }, { ...from, address, typed: draft.values.get(label) });
  if (operand.arity !== "variadic") {
    const only = field(name, { given, sample }, addresses[0]);
    return { fields: [only], element: only.element, read: only.read };
  }
  const fields = [];
  const more = h("button.quiet", { type: "button" }, `Add a tensor to ${name}`);
  const element = h("div.variadic", null, more);
  const add = () => {
    const at = fields.length;
    fields.push(
      field(`${name}[${at}]`, { given: given?.[at], sample: sample?.[at] }, addresses[at]),
    );
    more.before(fields.at(-1).element);
  };
  (addresses.length ? addresses : (given ?? [undefined])).forEach(add);
  more.addEventListener("click", () => {
    add();
    fields.at(-1).element.querySelector("input").focus();
  });
  const read = (how) => fields.map((field) => field.read(how)).filter((each) => each !== undefined);
  return { fields, element, read };
}

function optionFields({ server, op, kernels }, query) {
  const saved = (name) => query.get(`options.${name}`) ?? "";
  const devices = server.devices.map(({ name }) => name);
  const supposed = devices.some((name) => name.startsWith("cuda"))
    ? []
    : [["cuda", "cuda (explain only)"]];
  const device = select(
    { "aria-label": "device" },
    [["", "default"], ...devices, ...(server.cluster ? ["cluster"] : []), ...supposed],
    saved("device"),
  );
  const pins = [...new Set(kernels.map(({ name }) => name)), ...(op.expander ? ["expansion"] : [])];
  const kernel = select({ "aria-label": "kernel" }, [["", "best match"], ...pins], saved("kernel"));
  const [experimental, profile] = ["experimental", "profile"].map((name) =>
    h("input", { type: "checkbox", checked: saved(name) === "true" }),
  );

  const given = (options) => Object.entries(options).filter(([, value]) => value);
  const chosen = () => ({
    device: device.value,
    kernel: kernel.value,
    experimental: experimental.checked,
    profile: profile.checked,
  });
  const read = ({ action }) => {
    const only = action === "run" ? {} : { profile: false, suppose: device.value === "cuda" };
    return Object.fromEntries(given({ ...chosen(), ...only }));
  };
  const draft = () => given(chosen()).map(([name, value]) => [`options.${name}`, value]);

  const lists = [
    h("label.field", null, h("span", null, "device"), device),
    h("label.field", null, h("span", null, "kernel"), kernel),
  ];
  const checks = [
    h("label.check", null, experimental, "Allow experimental kernels"),
    h("label.check", null, profile, "Time each step"),
  ];
  return { lists, checks, read, draft };
}

export function callForm(subject, example, draft, { buttons, reset }) {
  const { op, dtypes } = subject;
  const [given, samples] = [example, subject.example?.call].map((each) => bound(op, each));
  const inputs = op.inputs.map((each) =>
    inputGroup(each, dtypes, {
      given: given.get(each.name),
      sample: samples.get(each.name),
      draft,
    }),
  );
  const attributes = op.attributes.map((each) =>
    attributeField(each, given.get(each.name), draft.query.get(each.name)),
  );
  const options = optionFields(subject, draft.query);
  const captions = ["", "dtype", "shape", "values"].map((text) => h("span", null, text));
  const tensorFields = () => inputs.flatMap(({ fields }) => fields);

  /** For the action "run", a tensor that has no values gets random ones. */
  function read(action) {
    const args = inputs.map((input) => input.read({ invent: action === "run" }) ?? null);
    while (args.at(-1) === null) args.pop();
    const named = attributes.map((field) => [field.name, field.read()]);
    const kwargs = Object.fromEntries(named.filter(([, value]) => value !== undefined));
    return { args, kwargs, options: options.read({ action }) };
  }

  /** The rows that are not empty, each with its `value` as a request writes it. */
  const tensors = (how = {}) =>
    tensorFields()
      .map((field) => ({ ...field, value: field.read(how) }))
      .filter(({ value }) => value !== undefined);

  function currentDraft() {
    const drafts = tensorFields().map((field) => ({ ...field, ...field.draft() }));
    const pairs = [
      ...drafts.map(({ operand, address }) => [operand.name, address]),
      ...attributes.map((field) => [field.name, field.draft()]).filter(([, text]) => text !== null),
      ...options.draft(),
    ];
    const values = new Map(drafts.map(({ label, typed }) => [label, typed]));
    return { query: new URLSearchParams(pairs), values };
  }

  const element = h(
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
    h("div.actions", null, buttons, options.checks, reset),
  );
  return { element, read, tensors, draft: currentDraft };
}
