// The REST API. Every path is relative, so the page works under a proxy's prefix.

import * as json from "./json.js";

const TOKEN_KEY = `opyard token for ${location.pathname}`;

export class Refusal extends Error {
  constructor(title, detail, status = 0) {
    super(detail);
    this.title = title;
    this.status = status;
  }
}

let token = null;
try {
  token = sessionStorage.getItem(TOKEN_KEY);
} catch {
  // Storage is blocked, so a token lasts until the page is loaded again.
}

export const hasToken = () => token !== null;

/** It is kept for this tab alone. Null forgets it. */
export function setToken(text) {
  token = text;
  try {
    if (text === null) sessionStorage.removeItem(TOKEN_KEY);
    else sessionStorage.setItem(TOKEN_KEY, text);
  } catch {
    // As above.
  }
}

export const opPath = (op, ...rest) => ["v1", "ops", ...[op, ...rest].map(segment)].join("/");

const segment = (text) => encodeURIComponent(text).replaceAll("%40", "@");

/** With `exact`, the reply's numbers are `Numeral`s. */
export function get(path, query = {}, options = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return request(`${path}?${search}`.replace(/\?$/, ""), { cache: "no-cache" }, options);
}

export function post(path, body, options = {}) {
  const headers = { "Content-Type": "application/json" };
  return request(path, { method: "POST", headers, body: json.stringify(body) }, options);
}

async function request(url, init, { exact = false, signal }) {
  const headers = { Accept: "application/json", ...init.headers };
  if (token !== null) headers.Authorization = `Bearer ${token}`;
  let response, text;
  try {
    response = await fetch(url, { ...init, headers, signal });
    text = await response.text();
  } catch {
    throw new Refusal("No answer", "The server cannot be reached. Check that it is running.");
  }
  if (!response.ok) throw refusal(response, text);
  return exact ? json.parse(text) : JSON.parse(text);
}

function refusal({ status, statusText, headers }, text) {
  // A proxy's own errors are not problem documents.
  const body = headers.get("Content-Type")?.includes("problem+json") ? JSON.parse(text) : {};
  const detail = body.detail ?? `The answer was ${status} ${statusText}.`;
  const error = new Refusal(body.code ? `${status} ${body.code}` : `${status}`, detail, status);
  error.requestId = body.request_id;
  if (status === 401) dispatchEvent(new CustomEvent("unauthorized", { detail: error }));
  return error;
}
