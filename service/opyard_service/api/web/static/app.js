// Chooses the view from the address: #/?q=, #/server, #/ops/NAME, and its /run and /plan.

import * as api from "./api.js";
import { catalogView } from "./catalog.js";
import { fill, h, problem, waiting } from "./dom.js";
import { counted } from "./format.js";
import { signInView } from "./signin.js";

const main = document.querySelector("main");
const [about, rest, leave] = ["about", "rest", "leave"].map((id) => document.getElementById(id));

let server = null;
let visit = new AbortController();

async function viewOf(signal) {
  const [, path, search] = location.hash.match(/^#?([^?]*)(.*)$/);
  const query = new URLSearchParams(search);
  const isAboutServer = path === "/server";
  if (!server || isAboutServer) server = await api.get("v1/server", {}, { signal });
  describe(server);
  if (isAboutServer) return (await import("./server.js")).serverView(server);
  const [, name, tab] = path.match(/^\/ops\/([^/]+)(?:\/(run|plan))?$/) ?? [];
  if (name) return (await import("./op.js")).opView(server, decoded(name), tab, signal);
  return catalogView(server, query, signal);
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function describe(known) {
  const devices = known?.devices.map((each) => each.model ?? each.name) ?? [];
  const workers = known?.cluster ? [counted(known.workers.length, "worker")] : [];
  fill(about, known && [known.version, ...new Set(devices), ...workers].join(" · "));
  rest.hidden = !known || api.hasToken(); // a link cannot carry the token
  leave.hidden = !known || !api.hasToken();
}

function present({ title, content, focus }) {
  document.title = title ? `${title} · opyard` : "opyard";
  fill(main, content).removeAttribute("aria-busy");
  (focus ?? main.querySelector("h1")).focus({ preventScroll: true });
}

function failedView(error) {
  const again = h("button", { type: "button", onclick: navigate }, "Try again");
  const title = error.status === 404 ? "Not found" : "This did not load";
  const heading = h("h1", { tabindex: -1 }, title);
  return { title, content: h("div.narrow", null, heading, problem(error), again) };
}

async function navigate() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  if (!main.querySelector("h1")) fill(main, waiting("Loading…"));
  main.setAttribute("aria-busy", "true");
  const view = await viewOf(signal).catch(failedView);
  if (signal.aborted) return;
  present(view);
  scrollTo(0, 0);
}

function askForToken(reason) {
  visit.abort();
  api.setToken(null);
  describe((server = null));
  present(
    signInView(reason, (token) => {
      api.setToken(token);
      navigate();
    }),
  );
}

addEventListener("hashchange", navigate);
addEventListener("unauthorized", ({ detail }) => {
  // Several requests may be refused at once, and the first has already asked.
  if (!visit.signal.aborted) askForToken(api.hasToken() ? detail : null);
});
leave.addEventListener("click", () => askForToken(null));
addEventListener("keydown", (event) => {
  const isTyping = event.target.closest?.("input, textarea, select");
  if (event.key !== "/" || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  const search = document.getElementById("search");
  if (search) search.select();
  else location.hash = "#/";
});
navigate();
