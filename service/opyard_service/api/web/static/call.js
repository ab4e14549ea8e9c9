// Runs or explains what the form says.

import * as api from "./api.js";
import { fill, h, muted, outlet, problem, reveal } from "./dom.js";
import { discardDrafts, draftOf, draftSaver } from "./drafts.js";
import { Mistake } from "./fields.js";
import { callForm } from "./form.js";
import { spec } from "./format.js";
import { Numeral } from "./json.js";
import { planView } from "./plan.js";
import { resultView } from "./result.js";
import { curl, curlFromFile } from "./snippet.js";
import { sizeOf } from "./tensor.js";

const LABELS = { run: "Run", explain: "Explain" };
const MOST_VALUES_IN_LINE = 2048; // Linux allows one argument of a command 128 KiB

const isNumber = (value) => value instanceof Numeral || value.complex || typeof value !== "object";

/** With no draft, the tab "plan" starts from shapes that are large enough to fuse. */
export function callPanel(subject) {
  const { name, tab, example, signal } = subject;
  const actions = tab === "plan" ? ["explain", "run"] : ["run", "explain"];
  const buttons = actions.map((value, at) =>
    h(at ? "button" : "button.primary", { value }, LABELS[value]),
  );
  const onclick = () => (discardDrafts(name), subject.reload());
  const reset = h("button.quiet.reset", { type: "button", hidden: true, onclick }, "Reset");
  const draft = draftOf(name, subject.query);
  const start = tab === "plan" ? example?.large : example?.call;
  const form = callForm(subject, start, draft, { buttons, reset });
  const [line, answer] = [h("div"), h("div.answer", { tabindex: -1 })];
  const [show, save] = [outlet(answer), draftSaver(name)];
  let action = actions[0];

  async function run(call, signal) {
    const inputs = form.tensors({ invent: true }).filter((each) => each.isRandom());
    const began = performance.now();
    const reply = await api.post(api.opPath(name, "run"), call, { signal, exact: true });
    const random = inputs.map(({ label, value }) => ({ name: label, ...value }));
    return resultView(reply, random, (performance.now() - began) / 1000);
  }

  async function explain(call, signal) {
    // A plan numbers the inputs that are not written into it.
    const numbered = form.tensors().filter((each) => !each.operand.static && !isNumber(each.value));
    const plans = [false, true].map((fuse) => {
      const body = { ...call, options: { ...call.options, fuse } };
      return api.post(api.opPath(name, "dataflow"), body, { signal });
    });
    // One way may have a plan where the other has none, as when a kernel is pinned.
    const [before, after] = await Promise.allSettled(plans);
    if (after.status === "rejected") throw after.reason;
    const labels = numbered.map(({ label }) => label);
    return planView(before.value ?? before.reason, after.value, labels);
  }

  function lineOf(action) {
    const sent = form.tensors().filter((each) => action === "run" || !each.isRandom());
    const sizes = sent.map(({ value }) =>
      value.shape ? sizeOf(value.shape) : [value].flat(64).length,
    );
    if (sizes.reduce((sum, size) => sum + size, 0) <= MOST_VALUES_IN_LINE)
      return curl(name, action, form.read(action));
    return curlFromFile(name, action, () => checkedCall(action));
  }

  function showLine() {
    try {
      fill(line, lineOf(action));
    } catch (error) {
      fill(line, muted(error instanceof Mistake ? `${error.title}.` : error.message));
    }
  }

  function clearMistake() {
    form.element.querySelector(".problem")?.remove();
    form.element.querySelector("[aria-invalid]")?.removeAttribute("aria-invalid");
  }

  /** The call, or else null, with the mistake shown at its field. */
  function checkedCall(action) {
    clearMistake();
    try {
      return form.read(action);
    } catch (error) {
      if (!(error instanceof Mistake)) throw error;
      const note = problem(error);
      error.control.closest(".tensor, .field").after(note);
      error.control.setAttribute("aria-invalid", "true");
      error.control.focus();
      reveal(note);
      return null;
    }
  }

  /** The server knows an input by its position, so a refusal is given the form's names. */
  function withInputs(error, tensors) {
    const typed = tensors.filter(({ value }) => value.shape);
    const named = typed.map(({ label, value }) => `\`${label}\` is ${spec(value)}`);
    if (error.status === 422 && named.length) error.message += `\nHere ${named.join(", ")}.`;
    throw error;
  }

  /** Gives whether an answer has been shown. */
  function send() {
    showLine();
    const call = checkedCall(action);
    if (!call) return show("", async () => null).then(() => false);
    const [work, tensors] = [action === "run" ? run : explain, form.tensors()];
    return show("Asking the server…", (latest) =>
      work(call, AbortSignal.any([latest, signal])).catch((error) => withInputs(error, tensors)),
    );
  }

  function remember() {
    if (signal.aborted) return; // the address is another view's by now
    save(form.draft());
    reset.hidden = false;
  }

  form.element.append(
    h("details", { open: tab === "run" }, h("summary", null, "As a curl line"), line),
  );
  form.element.addEventListener("input", () => (clearMistake(), remember(), showLine()));
  form.element.addEventListener("submit", async (event) => {
    event.preventDefault();
    action = event.submitter?.value ?? actions[0];
    if (!(await send())) return;
    // This also closes a phone's keyboard, which would cover the answer.
    if (matchMedia("(pointer: coarse)").matches) answer.focus({ preventScroll: true });
    reveal(answer);
  });
  if (draft.query.size) remember();
  if (tab === "plan" && (example || draft.query.size)) send();
  else showLine();
  return h("div.stack", null, form.element, answer);
}
