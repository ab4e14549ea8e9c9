// An op's page: its heading, and the tab that the address names.

import * as api from "./api.js";
import { callPanel } from "./call.js";
import { h, opLink, prose, tag } from "./dom.js";
import { pinned } from "./format.js";
import { overview } from "./overview.js";

const TABS = [
  ["", "Overview"],
  ["run", "Run"],
  ["plan", "Plan"],
];

export async function opView(server, name, tab = "", signal) {
  const [op, { kernels }, support, { example }] = await Promise.all([
    api.get(api.opPath(name), {}, { signal, exact: true }),
    api.get(api.opPath(name, "kernels"), {}, { signal }),
    api.get("v1/support", { ops: name }, { signal }),
    api.get(api.opPath(name, "example"), {}, { signal, exact: true }),
  ]);
  const subject = { server, name, op, kernels, example, signal };
  Object.assign(subject, { dtypes: support.dtypes, support: support.ops[name] ?? {} });

  const tabs = TABS.map(([each, text]) =>
    h("a", { href: opLink(name, each), "aria-current": each === tab && "page" }, text),
  );
  const isOutdated = op.versions.some(
    ({ version, current }) => current && `${version}` !== `${op.version}`,
  );
  const content = [
    h(
      "div.title",
      null,
      h("h1", { tabindex: -1 }, op.name),
      op.version && tag(`v${op.version}`, "accent"),
      isOutdated && tag("not the current version", "warn"),
      op.flags.map((flag) => tag(flag)),
    ),
    op.doc.split(/\n\s*\n/).map((text) => text && h("p.doc", null, prose(text))),
    h("nav.tabs", { "aria-label": "This op" }, tabs),
    tab ? callPanel(subject, tab) : overview(subject),
  ];
  const wasOnTabs = document.activeElement.closest(".tabs");
  const focus = wasOnTabs && tabs.find((each) => each.hasAttribute("aria-current"));
  return { title: pinned(op.name, op.version), content, focus };
}
