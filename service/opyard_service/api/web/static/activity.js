// What the server runs now, for whom, and at what rates.

import { code, h, muted, opLink, section, svg, table, tag } from "./dom.js";
import { counted, rounded, seconds } from "./format.js";

const CHART_HEIGHT = 100;
const STATE_TONES = { running: "accent", waiting: "warn", planning: "plain" };

const unknown = (text) => h("span.muted", null, text);
const rate = (value) => rounded(value).toLocaleString("en");

function party({ caller, op, device }) {
  return [
    op === "graph" ? "a graph" : h("a", { href: opLink(op) }, code(op)),
    caller ?? unknown("another token"),
    device ?? unknown("none"),
  ];
}

function figures({ running, waiting, total }) {
  const figure = (term, value, isBad) =>
    h(isBad ? "div.bad" : "div", null, h("dt", null, term), h("dd", null, value));
  return h(
    "dl.figures",
    null,
    figure("calls a second", rate(total.calls_per_second)),
    figure("mean time", total.mean_seconds === null ? "–" : seconds(total.mean_seconds)),
    figure("running", running),
    figure("waiting", waiting),
    figure("failures a second", rate(total.failures_per_second), total.failures_per_second > 0),
  );
}

function chart(history) {
  const most = Math.max(...history);
  const bars = history.map((calls, at) => {
    const height = calls && Math.max((calls / most) * CHART_HEIGHT, 2);
    return svg("rect", { x: at + 0.1, y: CHART_HEIGHT - height, width: 0.8, height });
  });
  const caption = `Calls in each of the last ${history.length} seconds`;
  const box = { viewBox: `0 0 ${history.length} ${CHART_HEIGHT}`, preserveAspectRatio: "none" };
  return [
    svg("svg.chart", { ...box, role: "img", "aria-label": caption }, bars),
    h(
      "div.spread",
      null,
      muted(caption),
      muted(most ? `at most ${counted(most, "call")}` : "none"),
    ),
  ];
}

/** In the order of their names, so that a row stays where it is. */
function rates({ rates, rate_seconds }) {
  const nameOf = ({ op, caller, device }) => `${op} ${caller} ${device}`;
  const rows = rates
    .toSorted((a, b) => nameOf(a).localeCompare(nameOf(b)))
    .map((each) => [
      ...party(each),
      rate(each.calls_per_second),
      seconds(each.mean_seconds),
      rate(each.failures_per_second),
    ]);
  return section(
    `The last ${rate_seconds} seconds`,
    rows.length
      ? table(["op", "for", "device", "calls/s", "mean time", "failures/s"], rows)
      : muted("No call has ended."),
  );
}

function calls({ calls, running, waiting }) {
  const rows = calls.map((each) => [
    ...party(each),
    tag(each.state, STATE_TONES[each.state]),
    seconds(each.seconds),
  ]);
  return section(
    "Calls now",
    rows.length
      ? table(["op", "for", "device", "state", "age"], rows)
      : muted("No call is running or waiting."),
    running + waiting > rows.length && muted(`These are the oldest of ${running + waiting}.`),
  );
}

/** `activity` is the reply of its route. */
export const activityView = (activity) => [
  section("Activity", figures(activity), chart(activity.history)),
  h("div.live", null, rates(activity), calls(activity)),
];
