// An op's page: its heading, and the tab that the address names.

import * as api from "./api.js";
import { callPanel } from "./call.js";
import { fill, h, later, opLink, prose, tag } from "./dom.js";
import { pinned } from "./format.js";
import * as json from "./json.js";
import { overview } from "./overview.js";

const PATIENCE_SECONDS = 0.5;
const TABS = [
  ["", "Overview"],
  ["run", "Run"],
  ["plan", "Plan"],
];

/** `visit` has the server, the op's name, the tab, the address's query, a signal and `reload`. */
export async function opView(visit) {
  const { name, tab, signal, reload } = visit;
  const details = () => api.get(api.opPath(name), {}, { signal, exact: true });
  // For an op that does not say what it takes, the server may search long for these two.
  const support = tab ? null : api.get("v1/support", { ops: name }, { signal });
  const examples = api.get(api.opPath(name, "example"), {}, { signal, exact: true });
  const pause = new Promise((resume) => setTimeout(resume, PATIENCE_SECONDS * 1000));
  const [op, { kernels }, { dtypes }] = await Promise.all([
    details(),
    api.get(api.opPath(name, "kernels"), {}, { signal }),
    api.get("v1/support", { ops: "," }, { signal }),
    Promise.race([Promise.allSettled([support, examples]), pause]),
  ]);
  const subject = { ...visit, op, kernels, dtypes };
  const panel = ({ example }) => callPanel({ ...subject, example });

  const tabs = TABS.map(([each, text]) =>
    h("a", { href: opLink(name, each), "aria-current": each === tab && "page" }, text),
  );
  const isOutdated = op.versions.some(
    ({ version, current }) => current && `${version}` !== `${op.version}`,
  );
  const notice = h("p.notice", { role: "status" });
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
    notice,
    tab ? later(examples, "Looking for an example…", panel) : overview(subject, support, examples),
  ];

  /** Its history has each write to it or to its kernels. An answer on show is not taken away. */
  async function refresh() {
    const now = await details().catch((error) =>
      error.status === 404 ? null : Promise.reject(error),
    );
    if (json.stringify(now) === json.stringify(op)) return;
    if (!tab) return reload();
    const again = h("button.quiet", { type: "button", onclick: reload }, "Show it as it is now");
    fill(
      notice,
      now ? "This op or its kernels have changed. " : "This op has been removed. ",
      now && again,
    );
  }

  const wasOnTabs = document.activeElement.closest(".tabs");
  const focus = wasOnTabs && tabs.find((each) => each.hasAttribute("aria-current"));
  return { title: pinned(op.name, op.version), content, focus, refresh };
}
