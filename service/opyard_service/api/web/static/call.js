// Runs or explains what the form says.

import * as api from "./api.js";
import { fill, h, muted, outlet } from "./dom.js";
import { callForm } from "./form.js";
import { planView } from "./plan.js";
import { resultView } from "./result.js";
import { curl } from "./snippet.js";

const LABELS = { run: "Run", explain: "Explain" };

/** The tab "plan" starts from shapes that are large enough to fuse, and explains them at once. */
export function callPanel(subject, tab) {
  const { name, example } = subject;
  const actions = tab === "plan" ? ["explain", "run"] : ["run", "explain"];
  const buttons = actions.map((value, at) =>
    h(at ? "button" : "button.primary", { value }, LABELS[value]),
  );
  const form = callForm(subject, tab === "plan" ? example?.large : example?.call, buttons);
  const [line, answer] = [h("div"), h("div.answer")];
  const show = outlet(answer);
  let action = actions[0];

  async function run(signal) {
    const call = form.read({ action: "run", invent: true });
    const start = performance.now();
    const reply = await api.post(api.opPath(name, "run"), call, { signal, exact: true });
    return resultView(reply, (performance.now() - start) / 1000);
  }

  async function explain(signal) {
    const [call, labels] = [form.read({ action: "explain" }), form.labels()];
    const plans = [false, true].map((fuse) => {
      const body = { ...call, options: { ...call.options, fuse } };
      return api.post(api.opPath(name, "dataflow"), body, { signal });
    });
    // One way may have a plan where the other has none, as when a kernel is pinned.
    const [before, after] = await Promise.allSettled(plans);
    if (after.status === "rejected") throw after.reason;
    return planView(before.value ?? before.reason, after.value, labels);
  }

  function showLine() {
    try {
      const shown = form.lacksValues() ? "explain" : action;
      fill(line, curl(name, shown, form.read({ action: shown })));
    } catch (error) {
      fill(line, muted(`${error.title}. ${error.message}`));
    }
  }

  function send() {
    showLine();
    const work = action === "run" ? run : explain;
    show("Asking the server…", (signal) => work(AbortSignal.any([signal, subject.signal])));
  }

  form.element.append(
    h("details", { open: tab === "run" }, h("summary", null, "As a curl line"), line),
  );
  form.element.addEventListener("input", showLine);
  form.element.addEventListener("submit", (event) => {
    event.preventDefault();
    action = event.submitter?.value ?? actions[0];
    send();
  });
  if (tab === "plan" && example) send();
  else showLine();
  return h("div.stack", null, form.element, answer);
}
