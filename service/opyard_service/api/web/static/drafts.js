// What was typed into each op's form. The address holds the dtypes, shapes, attributes and options.
// Values may be long, so the tab keeps them, under that address's query.

import { keep, recall } from "./storage.js";

const MOST_DRAFTS = 24;

const drafts = () => recall("drafts") ?? []; // the newest first

/** Brackets and commas need no escape in a fragment, and a shape reads better without. */
const textOf = (query) => query.toString().replace(/%5B|%5D|%2C/g, decodeURIComponent);

function setAddress(text) {
  const address = location.hash.split("?")[0] + (text && `?${text}`);
  if (address !== location.hash) history.replaceState(null, "", address);
}

/** The draft for the address, or else the op's newest. Its `values` are by the inputs' labels. */
export function draftOf(op, query) {
  const text = textOf(query);
  const found = drafts().find((each) => each.op === op && (!text || each.query === text));
  return { query: new URLSearchParams(found?.query ?? text), values: new Map(found?.values) };
}

/** Gives `save(draft)` for one visit to a form. The draft that it began with is kept for Back. */
export function draftSaver(op) {
  let [first, latest] = [null, null];
  return ({ query, values }) => {
    const draft = { op, query: textOf(query), values: [...values] };
    const isReplaced = (each) =>
      (each === latest && each !== first) || (each.op === op && each.query === draft.query);
    keep("drafts", [draft, ...drafts().filter((each) => !isReplaced(each))].slice(0, MOST_DRAFTS));
    [first, latest] = [first ?? draft, draft];
    setAddress(draft.query);
  };
}

export function discardDrafts(op) {
  keep(
    "drafts",
    drafts().filter((each) => each.op !== op),
  );
  setAddress("");
}

export const forgetDrafts = () => keep("drafts", null);
