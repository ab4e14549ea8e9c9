// Asks for a token.

import { code, h, muted, problem } from "./dom.js";

/** `refusal` is what the last token got, if there was one. */
export function signInView(refusal, use) {
  const field = h("input", {
    type: "password",
    required: true,
    autocomplete: "current-password",
    pattern: " *[!-~]+ *", // all that a header can hold
    title: "A token has only ASCII letters, digits and punctuation.",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    use(field.value.trim());
  };
  const form = h(
    "form.card.narrow.signin",
    { onsubmit },
    h("h1", null, "This server needs a token"),
    muted(
      "Ask its admin for one, or run ",
      code("opyard admin-token"),
      " on its machine. It is kept until you close this tab.",
    ),
    refusal && problem(refusal),
    h("label.field", null, h("span", null, "Token"), field),
    h("button.primary", null, "Continue"),
  );
  return { title: "Token", content: form, focus: field };
}
