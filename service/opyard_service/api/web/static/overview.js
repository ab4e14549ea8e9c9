// What the registry knows of an op.

import { code, h, later, muted, opLink, section, table, tag } from "./dom.js";
import { moment, pinned } from "./format.js";
import * as json from "./json.js";
import { kernelsSection, publishedSection } from "./kernels.js";
import { cells, heading, kindsOf } from "./matrix.js";
import { curl } from "./snippet.js";

const TRAITS = ["header_only", "host_memory", "mutable", "no_grad", "static"];

/** `support` and `examples` are replies that may not have come yet. */
export function overview(subject, support, examples) {
  return h(
    "div.stack",
    null,
    signatures(subject.op),
    section(
      "Runs on",
      later(support, "Trying each dtype…", (reply) => runsOn(subject, reply)),
    ),
    section(
      "Call it",
      later(examples, "Looking for an example…", (reply) => call(subject, reply)),
    ),
    kernelsSection(subject),
    publishedSection(subject),
    versions(subject.op),
  );
}

function operand(each, role) {
  const shape = each.shape ? `[${each.shape.map((n) => n ?? "?").join(",")}]` : "";
  const traits = TRAITS.filter((trait) => each[trait]);
  if (each.arity !== "single") traits.unshift(each.arity);
  const type = each.dtype ? each.dtype + shape : "Tensor";
  return [code(each.alias ?? each.name), role, [code(type), traits.map((trait) => tag(trait))]];
}

function attribute({ name, type, required, default: value }) {
  return [code(name), "attribute", code(required ? type : `${type} = ${json.stringify(value)}`)];
}

function signatures(op) {
  const rows = [
    ...op.inputs.map((each) => operand(each, "input")),
    ...op.attributes.map(attribute),
    ...op.outputs.map((each) => operand(each, "output")),
  ];
  const overloads = op.overloads.map(({ declaration }) => h("li", null, code(declaration)));
  return section(
    "Signatures",
    h("ul.signatures", null, overloads),
    h("div.plain", null, table(["name", "role", "type"], rows)),
  );
}

function runsOn({ server, name }, { dtypes, ops }) {
  const rows = kindsOf(server).map((kind) =>
    h("tr", null, h("th", { scope: "row" }, code(kind)), cells(dtypes, ops[name] ?? {}, [kind])),
  );
  return h("table.matrix", null, heading("device", dtypes), h("tbody", null, rows));
}

function call({ name }, { example }) {
  if (!example) return muted("The server found no valid call of this op to show.");
  const why =
    "This asks for the outputs' specs. A run needs a kernel, a resident array or more data than a line holds.";
  return [example.action !== "run" && muted(why), curl(name, example.action, example.call)];
}

function versions(op) {
  const rows = op.versions.map(({ version, author, created, current }) => [
    [
      h("a", { href: opLink(pinned(op.name, version)) }, pinned(op.name, version)),
      current && tag("current", "accent"),
    ],
    author,
    moment(created),
  ]);
  const events = op.history.map(({ at, author, action, kind, kernel, version }) => [
    [`${action} ${kind} `, code(pinned(kernel || op.name, version))],
    author,
    moment(at),
  ]);
  return section(
    "Versions",
    rows.length
      ? table(["version", "author", "registered"], rows.reverse())
      : muted("It is built in, so its version is the server's."),
    events.length > 0 && [
      h("h3", null, "History"),
      table(["change", "by", "when"], events.reverse()),
    ],
  );
}
