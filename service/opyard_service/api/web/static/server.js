// What the server does and has, and the limits that it holds callers to.

import { activityView } from "./activity.js";
import * as api from "./api.js";
import { code, facts, h, muted, section, table, tag, update } from "./dom.js";
import { bytes, counted } from "./format.js";
import { poll } from "./polling.js";

const LIVE_SECONDS = 1;

const share = (used, whole) => `${bytes(used)} of ${bytes(whole)}`;

function devices({ devices, default_device }) {
  const rows = devices.map(({ name, model, threads, waiting, memory }) => [
    [code(name), name === default_device && tag("default", "accent")],
    model ?? counted(threads, "thread"),
    share(memory.used, memory.limit),
    share(memory.resident, memory.resident_quota),
    counted(waiting, "call"),
  ]);
  return section("Devices", table(["device", "has", "memory", "resident", "waiting"], rows));
}

function cluster({ cluster, workers }) {
  const rows = workers.map(({ id, address, device, threads, memory_limit }) => [
    id,
    code(address),
    device,
    threads,
    memory_limit ? bytes(memory_limit) : "no limit",
  ]);
  const refused = Object.entries(cluster.refused).map(([address, why]) => [code(address), why]);
  return section(
    "Cluster",
    facts([["scheduler", code(cluster.scheduler)]]),
    rows.length
      ? table(["worker", "address", "device", "threads", "memory"], rows)
      : muted("It has no workers."),
    refused.length > 0 && [h("h3", null, "Not used"), table(["address", "reason"], refused)],
  );
}

function software({ compilers, plugins, native_kernels }) {
  const row = (name, isOn, detail) => [
    name,
    [isOn ? tag("on", "accent") : tag("off"), detail && h("span.muted.reason", null, detail)],
  ];
  const rows = [
    ...compilers.map((each) =>
      row(`${each.language.toUpperCase()} compiler`, each.available, each.detail),
    ),
    row("clients' kernels", native_kernels, null),
    ...plugins.map(({ name, error }) => row(["plugin ", code(name)], !error, error)),
  ];
  return section("Compilers and plugins", facts(rows));
}

/** The end of a limit's name gives its unit, so the page keeps no list of them. */
function amount(name, value) {
  if (typeof value !== "number") return value === null ? "none" : JSON.stringify(value);
  if (name.endsWith("bytes")) return bytes(value);
  return `${value.toLocaleString("en")}${name.endsWith("seconds") ? " s" : ""}`;
}

function limits({ limits }) {
  const rows = Object.keys(limits)
    .sort()
    .map((name) =>
      h("div", null, h("dt", null, code(name)), h("dd", null, amount(name, limits[name]))),
    );
  return section("Limits", h("dl.limits", null, rows));
}

export async function serverView(server, signal) {
  const content = h("div.stack");
  const draw = (server, activity) =>
    update(
      content,
      h("div.spread", null, h("h1", { tabindex: -1 }, "This server"), muted(server.version)),
      activityView(activity),
      devices(server),
      server.cluster && cluster(server),
      software(server),
      limits(server),
    );
  const ask = (signal, ...paths) => Promise.all(paths.map((path) => api.get(path, {}, { signal })));
  draw(server, ...(await ask(signal, "v1/activity")));
  poll(LIVE_SECONDS, signal, async (signal) =>
    draw(...(await ask(signal, "v1/server", "v1/activity"))),
  );
  return { title: "Server", content };
}
