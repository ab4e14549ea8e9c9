// JSON that keeps each number as it was written. JavaScript would turn the float 1.0 into the
// integer 1, which the server types differently, and would round an int64.

export class Numeral {
  constructor(text) {
    this.text = text;
  }

  toString() {
    return this.text;
  }
}

const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;

export function parse(text) {
  JSON.parse(text); // so that an error is about the text as it was given
  const numerals = [];
  const indexed = text.replace(STRING_OR_NUMBER, (token) =>
    token.startsWith('"') ? token : numerals.push(new Numeral(token)) - 1,
  );
  return JSON.parse(indexed, (_, value) => (typeof value === "number" ? numerals[value] : value));
}

export function stringify(value) {
  if (value instanceof Numeral) return value.text;
  if (Array.isArray(value)) return `[${value.map(stringify).join(", ")}]`;
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const pairs = Object.entries(value).filter(([, each]) => each !== undefined);
  return `{${pairs.map(([key, each]) => `${JSON.stringify(key)}: ${stringify(each)}`).join(", ")}}`;
}
