// The REST API. Every path is relative, so the page works under a proxy's prefix.

import { bytes } from "./format.js";
import * as json from "./json.js";
import { keep, recall } from "./storage.js";

const MOST_REPLY_BYTES = 2 ** 26;

export class Refusal extends Error {
  constructor(title, detail, status = 0) {
    super(detail);
    this.title = title;
    this.status = status;
  }
}

export const token = () => recall("token");
export const hasToken = () => token() !== null;
/** Null forgets it. */
export const setToken = (text) => keep("token", text);

export const opPath = (op, ...rest) => ["v1", "ops", ...[op, ...rest].map(segment)].join("/");

const segment = (text) => encodeURIComponent(text).replaceAll("%40", "@");

/** With `exact`, the reply's numbers are `Numeral`s. */
export async function get(path, query = {}, options = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const url = `${path}?${search}`.replace(/\?$/, "");
  return parsed(await request(url, { cache: "no-cache" }, options), options);
}

export async function post(path, body, options = {}) {
  const headers = { "Content-Type": "application/json" };
  const init = { method: "POST", headers, body: json.stringify(body) };
  return parsed(await request(path, init, options), options);
}

/** It changes with each write to the registry, and at a restart. */
export async function registryTag(signal) {
  const { headers } = await request("v1/support?ops=,", { cache: "no-cache" }, { signal });
  return headers.get("ETag");
}

const parsed = ({ text }, { exact }) => (exact ? json.parse(text) : JSON.parse(text));

async function request(url, init, { signal }) {
  const headers = { Accept: "application/json", ...init.headers };
  if (hasToken()) headers.Authorization = `Bearer ${token()}`;
  let response, text;
  try {
    response = await fetch(url, { ...init, headers, signal });
    text = await textOf(response);
  } catch (error) {
    if (error instanceof Refusal) throw error;
    throw new Refusal("No answer", "The server cannot be reached. Check that it is running.");
  }
  if (!response.ok) throw refusal(response, text);
  return { text, headers: response.headers };
}

/** A reply that would use up the tab's memory is cut off. */
async function textOf({ body }) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  for (let part; !(part = await reader.read()).done;) {
    if ((text += part.value).length <= MOST_REPLY_BYTES) continue;
    reader.cancel();
    const detail = `The page takes a reply of up to ${bytes(MOST_REPLY_BYTES)}. Use curl, or the Python client.`;
    throw new Refusal("The reply is too large", detail);
  }
  return text;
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
