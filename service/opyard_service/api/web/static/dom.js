// Building elements. A string is only ever a text node, so nothing from the server is markup.

const SVG = "http://www.w3.org/2000/svg";

const isShown = (value) => value !== null && value !== undefined && value !== false;

/** Replace an element's children. They may be nested in lists, and null and false are skipped. */
export function fill(element, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (isShown(child)) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

/** Like `fill`, for content that has no listeners. What is unchanged stays, with its focus and any
 * selection, so a link can be clicked while the figures around it change. */
export function update(element, ...children) {
  const mend = (old, fresh) => {
    const [olds, news] = [[...old.childNodes], [...fresh.childNodes]];
    news.forEach((each, at) => {
      if (!olds[at]) old.append(each);
      else if (olds[at].cloneNode().isEqualNode(each.cloneNode())) mend(olds[at], each);
      else olds[at].replaceWith(each);
    });
    for (const each of olds.slice(news.length)) each.remove();
  };
  mend(element, fill(document.createDocumentFragment(), children));
  return element;
}

function build(element, classes, attributes, children) {
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

/** `h("a.quiet", {href}, "text")` */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, attributes, children);
}

export function svg(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS(SVG, tag), classes, attributes, children);
}

export const code = (text) => h("code", null, text);
export const muted = (...text) => h("p.muted", null, text);
export const tag = (text, tone = "plain") => h(`span.tag.${tone}`, null, text);
export const section = (title, ...body) => h("section.card", null, h("h2", null, title), body);
export const waiting = (text) => h("p.muted.waiting", { role: "status" }, text);

/** Text in which `backticks` mark code. */
export function prose(text) {
  return text.split(/`([^`\n]+)`/).map((part, at) => (at % 2 ? code(part) : part));
}

/** What may overflow can be scrolled by keyboard too. */
export function scroller(label, ...content) {
  return h("div.scroller", { tabindex: 0, role: "group", "aria-label": label }, content);
}

/** On a narrow screen, each row becomes a block whose cells carry their headings. */
export function table(headings, rows) {
  const cell = (content, at) => h("td", { "data-label": headings[at] }, h("div", null, content));
  return h(
    "table.listing",
    null,
    h(
      "thead",
      null,
      h(
        "tr",
        null,
        headings.map((text) => h("th", { scope: "col" }, text)),
      ),
    ),
    h(
      "tbody",
      null,
      rows.map((cells) => h("tr", null, cells.map(cell))),
    ),
  );
}

/** Pairs of a term and its value. Those with no value are left out. */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => isShown(value));
  return h(
    "dl.facts",
    null,
    given.map(([term, value]) => [h("dt", null, term), h("dd", null, value)]),
  );
}

/** Each choice is a value, or a value and its text. */
export function select(attributes, choices, chosen = "") {
  const options = choices.map((choice) => {
    const [value, text] = Array.isArray(choice) ? choice : [choice, choice];
    return h("option", { value, selected: value === chosen }, text);
  });
  return h("select", attributes, options);
}

export function problem(error) {
  const title = error.title ?? "The page failed";
  return h(
    "div.problem",
    { role: "alert" },
    h("strong", null, title),
    h("p", null, prose(error.message)),
    error.requestId ? muted("Request ", code(error.requestId)) : null,
  );
}

/** Scrolls no further than it takes to show the element, or else its top. */
export function reveal(element) {
  const isCalm = matchMedia("(prefers-reduced-motion: reduce)").matches;
  element.scrollIntoView({ block: "nearest", behavior: isCalm ? "instant" : "smooth" });
}

/** Gives `show(text, work)`, which fills the element with what the latest `work` comes to, and
 * gives whether that was this one. */
export function outlet(element) {
  let latest = null;
  return async (text, work) => {
    latest?.abort();
    const { signal } = (latest = new AbortController());
    element.setAttribute("aria-busy", "true");
    if (!element.hasChildNodes()) fill(element, waiting(text));
    const content = await work(signal).catch(problem);
    if (signal.aborted) return false;
    fill(element, content);
    element.removeAttribute("aria-busy");
    return true;
  };
}

/** An element that shows `view(answer)` once the answer has come. */
export function later(answer, text, view) {
  const element = h("div.later");
  outlet(element)(text, () => answer.then(view));
  return element;
}

export const opLink = (name, tab = "") => `#/ops/${encodeURIComponent(name)}${tab && `/${tab}`}`;
