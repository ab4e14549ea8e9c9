// Shows the OpenAPI document in Swagger UI, with the token that this tab has.

import * as api from "./api.js";
import { fill, h, problem, waiting } from "./dom.js";
import { signInView } from "./signin.js";
import { BASE } from "./storage.js";

const main = document.querySelector("main");

function askForToken(refusal) {
  const reason = api.hasToken() ? refusal : null;
  api.setToken(null);
  const { content, focus } = signInView(reason, (token) => {
    api.setToken(token);
    show();
  });
  fill(main, content);
  focus.focus();
}

function draw(described) {
  const domNode = h("div");
  fill(main, domNode);
  const swagger = SwaggerUIBundle({
    domNode,
    spec: { ...described, servers: [{ url: BASE }] },
    validatorUrl: null, // the default is an outside site
    deepLinking: true,
    onComplete: () => api.hasToken() && swagger.preauthorizeApiKey("token", api.token()),
  });
}

function show() {
  fill(main, waiting("Loading…"));
  api.get("openapi.json").then(draw, (error) => {
    if (error.status === 401) askForToken(error);
    else fill(main, problem(error));
  });
}

show();
