// Reads a value as people write or paste one: in JSON, in Python, as NumPy prints it, or as rows
// of numbers. It gives what a request would hold, with each number's digits as they were typed.

import { Numeral } from "./json.js";

const MOST_DEPTH = 64;

const DIGITS = String.raw`\d+(?:_\d+)*`;
const FINITE = String.raw`(?:${DIGITS}\.?(?:${DIGITS})?|\.${DIGITS})(?:e[+-]?\d+)?`;
const REAL = String.raw`(?:${FINITE}|(?:np\.|math\.)?(?:nan|inf(?:inity)?))`;
const COMPLEX = new RegExp(String.raw`(?:([+-]?${REAL}) *(?=[+-]))?([+-]? *${REAL})j`, "iy");
const NUMBER = new RegExp(`[+-]?${REAL}`, "iy");
const STRING = /"(?:[^"\\\n]|\\["\\/bfnrt]|\\u[\da-f]{4})*"|'[^'\n]*'/iy;
const WORD = /true|false|null|none|\.\.\./iy;
const WORDS = { true: true, false: false, null: null, none: null, "...": "..." };
const CONSTRUCTOR = /(?:\w+\.)?(?:array|asarray|tensor|(?:float|u?int|complex)\d+)\(/y;
const KEYWORDS = /(?:\s*,\s*\w+=(?:\([^)]*\)|[^,)]*))*\s*\)/y;
const BOUNDARY = /(?=[\s,;:)\]}]|$)/y;

function numberOf(text) {
  const [, sign, rest] = text
    .toLowerCase()
    .replace(/[ _+](?<!e\+)/g, "")
    .match(/^(-?)(.*)$/);
  if (rest.endsWith("nan")) return "NaN";
  if (rest.includes("inf")) return `${sign}Infinity`;
  const digits = rest.replace(/^\./, "0.").replace(/\.(?!\d)/, ".0");
  return new Numeral(sign + digits.replace(/^0+(?=\d)/, ""));
}

class Reader {
  constructor(text) {
    this.text = text.replaceAll("−", "-");
    this.at = 0;
    this.depth = 0;
  }

  take(pattern) {
    pattern.lastIndex = this.at;
    const found = pattern.exec(this.text);
    if (found) this.at = pattern.lastIndex;
    return found;
  }

  fail(from = this.at) {
    const [word] = this.text.slice(from).match(/^\s*(?:[^\s,;[\]()]{1,24}|\S)?/);
    const quoted = word.trim().replaceAll("`", "'");
    throw new SyntaxError(quoted ? `\`${quoted}\` cannot be read.` : "A bracket is not closed.");
  }

  /** Up to `end`. A semicolon begins another row, and so does a new line outside any bracket. */
  items(end, { isList }) {
    if (++this.depth > MOST_DEPTH) throw new SyntaxError("The brackets nest too deeply.");
    const [space, rowEnd] = this.depth > 1 ? [/\s*/y, /;/y] : [/[^\S\n]*/y, /[;\n]/y];
    const rows = [[]];
    let hasComma = false;
    while ((this.take(space), !this.take(end))) {
      if (this.take(rowEnd)) rows.push([]);
      else {
        rows.at(-1).push(this.value());
        this.take(space);
        if (this.take(/,/y)) hasComma = true;
      }
    }
    this.depth--;
    const [row = [], ...more] = rows.filter((each) => each.length);
    const isWhole = (each) => each.length === 1 && Array.isArray(each[0]);
    if (more.length) return [row, ...more].map((each) => (isWhole(each) ? each[0] : each));
    return row.length === 1 && !isList && !hasComma ? row[0] : row;
  }

  object() {
    const pairs = [];
    while (!this.take(/\s*}/y)) {
      const key = this.value();
      if (typeof key !== "string" || !this.take(/\s*:/y)) this.fail();
      pairs.push([key, this.value()]);
      this.take(/\s*,/y);
    }
    return Object.fromEntries(pairs);
  }

  value() {
    this.take(/\s*/y);
    if (this.take(/\[/y)) return this.items(/]/y, { isList: true });
    if (this.take(/\(/y)) return this.items(/\)/y, { isList: false });
    if (this.take(/{/y)) return this.object();
    const from = this.at;
    const value = this.take(CONSTRUCTOR) ? this.argument() : this.scalar();
    return this.take(BOUNDARY) && value !== undefined ? value : this.fail(from);
  }

  /** Of `array(…, dtype=int8)`. The form has its own field for the dtype. */
  argument() {
    this.depth++;
    const value = this.value();
    this.depth--;
    return this.take(KEYWORDS) ? value : this.fail();
  }

  scalar() {
    let found;
    if ((found = this.take(COMPLEX))) return { complex: [found[1] ?? "0", found[2]].map(numberOf) };
    if ((found = this.take(NUMBER))) return numberOf(found[0]);
    if ((found = this.take(WORD))) return WORDS[found[0].toLowerCase()];
    const [text] = this.take(STRING) ?? [];
    return text?.startsWith('"') ? JSON.parse(text.replaceAll("\t", "\\t")) : text?.slice(1, -1);
  }
}

/** Throws a `SyntaxError` that quotes what it could not read. */
export const parse = (text) => new Reader(text).items(/$/y, { isList: false });
