// What the page keeps for this tab alone. Each server under one origin has its own.

/** The server's address, with any prefix. */
export const BASE = new URL(".", location.href).href;

const known = new Map();
const keyOf = (name) => `opyard ${name} for ${BASE}`;

export function recall(name) {
  try {
    if (!known.has(name)) known.set(name, JSON.parse(sessionStorage.getItem(keyOf(name))));
  } catch {
    // Storage is blocked or full, so a value lasts until the page is loaded again.
  }
  return known.get(name) ?? null;
}

/** Null forgets it. */
export function keep(name, value) {
  known.set(name, value);
  try {
    sessionStorage.removeItem(keyOf(name));
    if (value !== null) sessionStorage.setItem(keyOf(name), JSON.stringify(value));
  } catch {
    // As above.
  }
}
