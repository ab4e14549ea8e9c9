// Keeps a view up to date, and says in the header when it cannot.

import { fill } from "./dom.js";

const PATIENCE_SECONDS = 10;

const warning = document.getElementById("offline");

/** Does `work(signal)` until the visit ends, with a pause between. A hidden tab asks nothing. */
export async function poll(seconds, visit, work) {
  for (;;) {
    await new Promise((resume) => setTimeout(resume, seconds * 1000));
    if (visit.aborted) return;
    if (document.hidden) continue;
    const signal = AbortSignal.any([visit, AbortSignal.timeout(PATIENCE_SECONDS * 1000)]);
    const error = await work(signal).then(
      () => null,
      (error) => error,
    );
    if (visit.aborted) return;
    fill(warning, error && `This view may be out of date. ${error.message}`);
  }
}

export const clearWarning = () => fill(warning);
