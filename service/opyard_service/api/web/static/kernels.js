// An op's kernels with their conditions, and the reports on those that clients published.

import * as api from "./api.js";
import { code, facts, h, muted, opLink, outlet, section, select, table, tag } from "./dom.js";
import { moment, pinned, rounded, seconds } from "./format.js";
import { source } from "./snippet.js";

const condition = (when) => (when === "True" ? h("span.muted", null, "always") : code(when));

function status({ available, reason }) {
  return available
    ? tag("available", "accent")
    : [tag("unavailable"), h("span.muted.reason", null, reason)];
}

export function kernelsSection({ op, kernels }) {
  const ranked = kernels.toSorted((a, b) => b.available - a.available || b.priority - a.priority);
  const rows = ranked.map((kernel) => [
    code(pinned(kernel.name, kernel.version)),
    kernel.device,
    kernel.priority,
    condition(kernel.when),
    status(kernel),
  ]);
  const { expander, adaptations } = op;
  const rewrites = [
    expander && [
      ["expands by ", op.version ? "its body" : code(expander.name)],
      "any",
      condition(expander.when),
    ],
    ...adaptations.map(({ target, device, when }) => [
      ["becomes ", h("a", { href: opLink(target) }, target)],
      device ?? "any",
      condition(when),
    ]),
  ].filter(Boolean);
  return section(
    "Kernels",
    rows.length
      ? table(["kernel", "device", "priority", "condition", "status"], rows)
      : muted("It has none of its own."),
    rewrites.length > 0 && [
      h("h3", null, "Rewrites"),
      table(["rewrite", "device", "condition"], rewrites),
    ],
  );
}

export function reportsSection({ name, kernels, signal }) {
  const published = kernels.filter((kernel) => kernel.version);
  if (!published.length) return null;
  return section(
    "Verification reports",
    published.map((kernel) => reportCard(name, kernel, signal)),
  );
}

function reportCard(op, kernel, signal) {
  const body = h("div");
  const show = outlet(body);
  const versions = h("span");
  const load = (version) =>
    show("Loading…", async () => {
      const path = api.opPath(op, "kernels", pinned(kernel.name, version));
      const [details, { report }] = await Promise.all(
        [path, `${path}/report`].map((each) => api.get(each, {}, { signal })),
      );
      if (!versions.hasChildNodes()) versions.append(chooser(kernel, details.versions, load));
      return described(details, report);
    });
  load(kernel.version);
  return h(
    "article.report",
    null,
    h("div.spread", null, h("h3", null, code(kernel.name)), versions),
    body,
  );
}

function chooser(kernel, versions, load) {
  const choices = versions.map(({ version, current }) => [
    `${version}`,
    `version ${version}${current ? " (current)" : ""}`,
  ]);
  const attributes = {
    "aria-label": `Version of ${kernel.name}`,
    onchange: ({ target }) => load(target.value),
  };
  return select(attributes, choices.reverse(), `${kernel.version}`);
}

function described(details, report) {
  const { author, created } = details.versions.find(({ version }) => version === details.version);
  return [
    facts([
      ["published", `by ${author}, ${moment(created)}`],
      ["condition", condition(details.when)],
      ...(report ? findings(report) : []),
    ]),
    report
      ? h(
          "ul.notes",
          null,
          report.notes.map((note) => h("li", null, note)),
        )
      : muted("This server holds no report on it."),
    h("details", null, h("summary", null, `Source (${details.language})`), source(details.source)),
  ];
}

function findings(report) {
  const beside = () =>
    `${rounded(report.speedup)}× the speed of ${report.baseline} (${seconds(report.baseline_seconds)})`;
  return [
    ["verified", moment(report.verified)],
    ["trials passed", report.trials.toLocaleString("en")],
    ["largest error", `${Number(Number(report.max_error).toPrecision(3))}`],
    ["time", [`${seconds(report.seconds)} on `, code(report.timed_on)]],
    ["speed-up", report.speedup !== null && beside()],
    ["shadowed by", report.shadowed_by.length > 0 && report.shadowed_by.join(", ")],
  ];
}
