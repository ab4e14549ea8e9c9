// Text to copy: a curl line, or a kernel's source.

import * as api from "./api.js";
import { fill, h } from "./dom.js";
import * as json from "./json.js";
import { save } from "./saving.js";
import { BASE } from "./storage.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function bodyOf({ args, kwargs = {}, options = {} }) {
  const given = (object) => (Object.keys(object).length ? object : undefined);
  return json.stringify({ args, kwargs: given(kwargs), options: given(options) });
}

/** It names the token's variable, so the line can be shared. */
function line(op, action, body) {
  const url = new URL(api.opPath(op, action), BASE).href;
  const token = api.hasToken() ? ' -H "Authorization: Bearer $OPYARD_TOKEN"' : "";
  return snippet("curl line", `curl -s ${quoted(url)}${token} --json ${quoted(body)}`, "command");
}

export const curl = (op, action, call) => line(op, action, bodyOf(call));

/** For a call that is too long for a command. `callOf()` gives it, or null if there is none. */
export function curlFromFile(op, action, callOf) {
  const file = "call.json";
  function onclick() {
    const call = callOf();
    if (call) save(file, bodyOf(call));
  }
  const button = h("button.quiet", { type: "button", onclick }, `Save ${file}`);
  const why = h(
    "p.muted",
    null,
    "The values are too many for a line, so it reads a file. ",
    button,
  );
  return [line(op, action, `@${file}`), why];
}

const C_TOKEN =
  /(\/\*[\s\S]*?\*\/|\/\/.*)|(^[ \t]*#[ \t]*\w+|\b(?:break|case|const|continue|else|extern|for|if|inline|restrict|return|static|struct|switch|typedef|void|while)\b)|(\b\d[\w.]*)/m;
const TOKEN_KINDS = [null, "span.comment", "span.keyword", "span.number"];

export function source(text) {
  const parts = text.split(C_TOKEN).map((part, at) => {
    const kind = TOKEN_KINDS[at % TOKEN_KINDS.length];
    return part && kind ? h(kind, null, part) : part;
  });
  return snippet("source", parts, "source");
}

function snippet(label, content, look) {
  const text = h("pre", { tabindex: 0, role: "group", "aria-label": label }, content);
  return h(
    `div.snippet.${look}`,
    null,
    text,
    copyButton(`Copy the ${label}`, () => text.textContent),
  );
}

export function copyButton(label, textOf) {
  const button = h("button.small.copy", { type: "button", "aria-label": label }, "Copy");
  const said = h("span.unseen", { role: "status" });
  button.addEventListener("click", async () => {
    const outcome = (await copy(textOf())) ? "Copied" : "Not copied";
    for (const each of [button, said]) fill(each, outcome);
  });
  button.addEventListener("blur", () => (fill(button, "Copy"), fill(said)));
  return [button, said];
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP, only localhost has that clipboard.
    const oncopy = (event) => (
      event.clipboardData.setData("text/plain", text),
      event.preventDefault()
    );
    addEventListener("copy", oncopy);
    const isCopied = document.execCommand("copy");
    removeEventListener("copy", oncopy);
    return isCopied;
  }
}
