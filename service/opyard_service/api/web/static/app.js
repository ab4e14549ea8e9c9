// Chooses the view from the address: #/?q=, #/server, #/ops/NAME, and its /run and /plan.
// A view is a title, its content, what takes the focus, and a `refresh` for when the registry changes.

import * as api from "./api.js";
import { catalogView } from "./catalog.js";
import { fill, h, problem, waiting } from "./dom.js";
import { forgetDrafts } from "./drafts.js";
import { counted } from "./format.js";
import { clearWarning, poll } from "./polling.js";
import { signInView } from "./signin.js";

const REGISTRY_SECONDS = 2;

const main = document.querySelector("main");
const [about, leave] = ["about", "leave"].map((id) => document.getElementById(id));

let visit = new AbortController();

async function viewOf(server, signal) {
  const [, path, search] = location.hash.match(/^#?([^?]*)(.*)$/);
  const query = new URLSearchParams(search);
  const [, name, tab = ""] = path.match(/^\/ops\/([^/]+)(?:\/(run|plan))?$/) ?? [];
  markCurrent(path === "/server" ? "#/server" : "#/");
  if (path === "/server") return (await import("./server.js")).serverView(server, signal);
  if (!name) return catalogView(server, query, signal);
  const { opView } = await import("./op.js");
  return opView({ server, name: decoded(name), tab, query, signal, reload });
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function markCurrent(address) {
  for (const link of document.querySelectorAll(".bar nav a"))
    link.ariaCurrent = link.getAttribute("href") === address ? "page" : null;
}

function describe(server) {
  const devices = server?.devices.map((each) => each.model ?? each.name) ?? [];
  const workers = server?.cluster ? [counted(server.workers.length, "worker")] : [];
  fill(about, server && [server.version, ...new Set(devices), ...workers].join(" · "));
  leave.hidden = !server || !api.hasToken();
}

function present({ title, content, focus }) {
  document.title = title ? `${title} · opyard` : "opyard";
  clearWarning();
  fill(main, content).removeAttribute("aria-busy");
  (focus ?? main.querySelector("h1")).focus({ preventScroll: true });
}

function failedView(error) {
  const again = h("button", { type: "button", onclick: navigate }, "Try again");
  const title = error.status === 404 ? "Not found" : "This did not load";
  const heading = h("h1", { tabindex: -1 }, title);
  const content = h("div.narrow", null, heading, problem(error), again);
  return { title, content, refresh: reload };
}

/** Draws the address's view again. Gives whether it did, or another visit came first. */
async function reload() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  if (!main.querySelector("h1")) fill(main, waiting("Loading…"));
  main.setAttribute("aria-busy", "true");
  let shownTag = null; // from before the view's own requests, so that no write is missed
  const load = async () => {
    const asked = [api.get("v1/server", {}, { signal }), api.registryTag(signal)];
    const [server, tag] = await Promise.all(asked);
    shownTag = tag;
    describe(server);
    return viewOf(server, signal);
  };
  const view = await load().catch(failedView);
  if (signal.aborted) return false;
  present(view);
  if (view.refresh) {
    poll(REGISTRY_SECONDS, signal, async (signal) => {
      const tag = await api.registryTag(signal);
      if (tag !== shownTag) await view.refresh();
      shownTag = tag;
    });
  }
  return true;
}

async function navigate() {
  if (await reload()) scrollTo(0, 0);
}

function askForToken(reason) {
  visit.abort();
  api.setToken(null);
  describe(null);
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
leave.addEventListener("click", () => {
  forgetDrafts();
  askForToken(null);
});
addEventListener("keydown", (event) => {
  const isTyping = event.target.closest?.("input, textarea, select");
  if (event.key !== "/" || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  const search = document.getElementById("search");
  if (search) search.select();
  else location.hash = "#/";
});
navigate();
