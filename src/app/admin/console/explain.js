// Asks the gateway what it would do with a request.

import { call, get } from "./api.js";
import { $, facts, h, list, pill, text } from "./dom.js";

const VERDICTS = {
  allow: ["Allowed", "This request would go out."],
  ask: ["Held", "This request would wait for approval."],
  deny: ["Refused", "This request would not go out."],
  observe: ["Observed", "No service lists this host; it would go out without a secret."],
};

let roles = [];

export async function refresh() {
  roles = (await get("roles")).items;
  $("role-field").hidden = !roles.length;
  list($("role"), roles, ({ name }) => name, ({ name }) => h("option", name));
  showParams();
}

function showParams() {
  const names = roles.find(({ name }) => name === $("role").value)?.params ?? [];
  list($("params"), names, (name) => name, (name) => h("label.long", name, h("input", { name, required: true })));
}

function question() {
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

function explanation(answer) {
  const [label, sentence] = VERDICTS[answer.verdict];
  return h(
    "div.card.padded",
    h("p", pill(answer.verdict, label), " ", h("b", sentence)),
    facts([
      ["Service", answer.service],
      ["Rule", answer.rule],
      ["Pattern", answer.pattern],
      ["From", answer.line ? `line ${answer.line} of the policy` : answer.preset && `the preset ${answer.preset}`],
      ["Secret attached", answer.secret],
      ["Reply", answer.code && `${answer.status} ${answer.code}`],
      ["The agent reads", answer.message],
    ]),
  );
}

$("role").onchange = showParams;
// An answer must not stand beside a question that it does not belong to.
$("explain-form").oninput = () => $("explanation").replaceChildren();
$("explain-form").onsubmit = async (event) => {
  event.preventDefault();
  try {
    $("explanation").replaceChildren(explanation(await call("POST", "explain", question())));
  } catch (error) {
    $("explanation").replaceChildren(h("p.advice.deny", text(error.message)));
  }
};
