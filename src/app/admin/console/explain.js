// Asks the gateway what it would do with a request.

import { call, get } from "./api.js";
import { $, definitionList, h, pill, syncList, text } from "./dom.js";

const VERDICTS = {
  allow: ["Allowed", "This request would go out."],
  ask: ["Held", "This request would wait for approval."],
  deny: ["Refused", "This request would not go out."],
  observe: ["Observed", "No rule allows it, but it would go out without a secret."],
};

let roles = [];

/** A link from a request's details fills the form in. */
export async function open(query) {
  if (!query.has("url")) return;
  await refresh();
  for (const name of ["method", "url", "role"]) $(name).value = query.get(name) ?? "";
  showParams();
  $("explain-form").requestSubmit();
}

export async function refresh() {
  roles = (await get("roles")).items;
  $("role-field").hidden = !roles.length;
  syncList($("role"), roles, ({ name }) => name, ({ name }) => h("option", name));
  showParams();
}

function showParams() {
  const names = roles.find(({ name }) => name === $("role").value)?.params ?? [];
  syncList($("params"), names, (name) => name, (name) => h("label.long", name, h("input", { name, required: true })));
}

function readForm() {
  const pieces = (id, separator) => $(id).value.split(separator).map((piece) => piece.trim()).filter(Boolean);
  const header = (line) => {
    const parts = /^([^:]+):\s*(.*)$/.exec(line);
    if (!parts) throw new Error("Write each header as “Name: value”.");
    return parts.slice(1);
  };
  const [method, url] = [$("method").value.trim().toUpperCase(), $("url").value.trim()];
  const params = [...$("params").querySelectorAll("input")].map(({ name, value }) => [name, value]);
  return {
    method,
    url: method === "CONNECT" || /^\w+:\/\//.test(url) ? url : `https://${url}`,
    role: $("role").value || null,
    params: Object.fromEntries(params),
    headers: pieces("headers", "\n").map(header),
    after: pieces("after", ","),
    data: $("data").value,
  };
}

function explanation(result) {
  const [label, sentence] = VERDICTS[result.verdict];
  return h(
    "div.card.padded",
    h("p", pill(result.verdict, label), " ", h("b", sentence)),
    definitionList([
      ["Service", result.service],
      ["Rule", result.rule],
      ["Pattern", result.pattern],
      ["From", result.line ? `line ${result.line} of ${result.team ?? result.boundary ?? "the policy"}` : result.preset && `the preset ${result.preset}`],
      ["Secret attached", result.secret],
      ["Reply", result.code && `${result.status} ${result.code}`],
      ["The agent reads", result.message],
      ["Note", result.note],
    ]),
  );
}

$("role").onchange = showParams;
// Clear the result when the form changes, since it no longer applies.
$("explain-form").oninput = () => $("explanation").replaceChildren();
$("explain-form").onsubmit = async (event) => {
  event.preventDefault();
  try {
    $("explanation").replaceChildren(explanation(await call("POST", "explain", readForm())));
  } catch (error) {
    $("explanation").replaceChildren(h("p.advice.deny", text(error.message)));
  }
};
