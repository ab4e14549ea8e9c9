// Text to copy: a curl line, or a kernel's source.

import * as api from "./api.js";
import { fill, h } from "./dom.js";
import * as json from "./json.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** It names the token's variable, so the line can be shared. */
export function curl(op, action, { args, kwargs = {}, options = {} }) {
  const given = (object) => (Object.keys(object).length ? object : undefined);
  const body = json.stringify({ args, kwargs: given(kwargs), options: given(options) });
  const url = new URL(api.opPath(op, action), location.origin + location.pathname).href;
  const token = api.hasToken() ? ' -H "Authorization: Bearer $OPYARD_TOKEN"' : "";
  return snippet("curl line", `curl -s ${quoted(url)}${token} --json ${quoted(body)}`, "command");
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
  const button = h("button.copy", { type: "button", "aria-label": `Copy the ${label}` }, "Copy");
  const said = h("span.unseen", { role: "status" });
  button.addEventListener("click", async () => {
    const outcome = (await copy(text)) ? "Copied" : "Selected";
    for (const each of [button, said]) fill(each, outcome);
  });
  button.addEventListener("blur", () => (fill(button, "Copy"), fill(said)));
  return h(`div.snippet.${look}`, null, text, button, said);
}

async function copy(element) {
  try {
    await navigator.clipboard.writeText(element.textContent);
    return true;
  } catch {
    // Over plain HTTP, only localhost has that clipboard.
    getSelection().selectAllChildren(element);
    return document.execCommand("copy");
  }
}
