// An op's kernels with their conditions, and the use and the reports of those that clients published.

import * as api from "./api.js";
import {
  code,
  facts,
  h,
  muted,
  opLink,
  outlet,
  section,
  select,
  table,
  tag,
  update,
} from "./dom.js";
import { moment, pinned, rounded, seconds } from "./format.js";
import { poll } from "./polling.js";
import { source } from "./snippet.js";

const USAGE_SECONDS = 2;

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
    kernel.measured ? "measured" : kernel.priority,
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

export function publishedSection({ name, kernels, signal }) {
  const published = kernels.filter((kernel) => kernel.version);
  if (!published.length) return null;
  return section(
    "Published kernels",
    published.map((kernel) => publishedCard(name, kernel, signal)),
  );
}

function publishedCard(op, kernel, signal) {
  const [use, body, versions] = [h("div"), h("div"), h("span")];
  const show = outlet(body);
  const pathOf = (version) => api.opPath(op, "kernels", pinned(kernel.name, version));
  const load = (version) =>
    show("Loading…", async () => {
      const paths = [pathOf(version), `${pathOf(version)}/report`];
      const [details, { report }] = await Promise.all(
        paths.map((each) => api.get(each, {}, { signal })),
      );
      if (!versions.hasChildNodes()) versions.append(chooser(kernel, details.versions, load));
      update(use, usage(details));
      return described(details, report);
    });
  load(kernel.version);
  poll(USAGE_SECONDS, signal, async (signal) => {
    update(use, usage(await api.get(pathOf(kernel.version), {}, { signal })));
  });
  return h(
    "article.report",
    null,
    h("h3", null, code(kernel.name)),
    use,
    h("div.spread", null, h("h4", null, "Verification"), versions),
    body,
  );
}

function listed(names, shown) {
  if (!names.length) return h("span.muted", null, "none");
  return names.map((name, at) => [at > 0 && ", ", shown(name)]);
}

function usage({ versions, notes }) {
  const link = (name) => h("a", { href: opLink(name) }, name);
  const rows = versions
    .toReversed()
    .map(({ version, current, usage }) => [
      [code(`${version}`), current && tag("current", "accent")],
      usage.calls.toLocaleString("en"),
      usage.saved_seconds ? seconds(usage.saved_seconds) : "0",
      usage.checks.toLocaleString("en"),
      usage.mismatches ? tag(usage.mismatches.toLocaleString("en"), "warn") : "0",
      listed(usage.ops, link),
      listed(usage.models, link),
      listed(usage.tokens, String),
    ]);
  return [
    h("h4", null, "Use since this server started"),
    table(
      ["version", "calls", "time saved", "checks", "mismatches", "ops", "models", "tokens"],
      rows,
    ),
    notes.map((note) => h("p.notice", null, note)),
  ];
}

function timings(report) {
  const rows = report.timings.map((each) => [
    [code(each.call), !each.alone && tag("among other ops")],
    seconds(each.seconds),
    each.baseline
      ? [seconds(each.baseline_seconds), h("span.muted", null, ` ${each.baseline}`)]
      : h("span.muted", null, "nothing else runs it"),
    each.baseline && `${rounded(each.baseline_seconds / each.seconds)}×`,
    each.takes ? tag("yes", "accent") : tag("no"),
  ]);
  const columns = ["call", "its time", "otherwise", "speed-up", "takes it"];
  return rows.length > 0 && [h("h4", null, "Timings"), table(columns, rows)];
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
    report && timings(report),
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
  return [
    ["verified", moment(report.verified)],
    ["trials passed", report.trials.toLocaleString("en")],
    ["largest error", `${Number(Number(report.max_error).toPrecision(3))}`],
    ["time", !report.timings.length && [`${seconds(report.seconds)} on `, code(report.timed_on)]],
    ["shadowed by", report.shadowed_by.length > 0 && report.shadowed_by.join(", ")],
  ];
}
