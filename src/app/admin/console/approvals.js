// Held requests, each with all that an approval covers, and the three answers.

import { call, get, needs, until } from "./api.js";
import { $, ask, duration, facts, h, list, number, pill, text, toast } from "./dom.js";

const SHOWN = 20;
/** A card that has just moved takes no approval: the click was aimed at another. */
const SETTLE = 700;
const GRANTS = { "15m": "15 minutes", "1h": "1 hour", "8h": "8 hours" };

/** The shown ones in full, by id. */
let described = new Map();

export async function refresh() {
  const { items } = await get("approvals?limit=1000");
  $("waiting-count").textContent = $("waiting-badge").textContent = number(items.length);
  $("waiting-count").classList.toggle("ask", items.length > 0);
  $("waiting-badge").hidden = !items.length;
  document.title = items.length ? `(${items.length}) Keystile` : "Keystile";
  if ($("approvals-view").hidden) return;

  items.sort((a, b) => Date.parse(a.created_at) - Date.parse(b.created_at));
  const waiting = (await Promise.all(items.slice(0, SHOWN).map(describe))).filter((one) => one?.request);
  described = new Map(waiting.map((approval) => [approval.id, approval]));
  rearrange(() => list($("approvals"), waiting, ({ id }) => id, card, (element, approval) => {
    element.querySelector("time").textContent = `expires in ${duration(until(approval.expires_at))}`;
  }));
  $("approvals-note").textContent = items.length > SHOWN ? `${items.length - SHOWN} more are waiting.` : "";
}

async function describe({ id }) {
  try {
    return described.get(id) ?? (await get(`approvals/${id}`));
  } catch (error) {
    if (error.status !== 404) throw error;
  }
}

function rearrange(change) {
  const places = new Map([...$("approvals").children].map((card) => [card, card.offsetTop]));
  change();
  for (const card of $("approvals").children) {
    if (!places.size || places.get(card) === card.offsetTop) continue;
    card.inert = true;
    setTimeout(() => (card.inert = false), SETTLE);
  }
}

function card(approval) {
  const { request } = approval;
  const button = (kind, label, act) => h(kind, label, needs("approve"), { onclick: () => act(approval) });
  const size = `${number(request.body_bytes)} bytes`;
  return h(
    "article.card.padded",
    h("div.byline", h("h2", text(approval.sandbox)), pill("idle", text(approval.role)), h("time.quiet")),
    h("p.mono.target", h("b", text(approval.method), " "), text(approval.url)),
    approval.message && h("p.advice.ask", text(approval.message)),
    facts([["Service", approval.service], ["Rule", approval.rule], ["Body", size]]),
    request.body && h("pre", text(request.body)),
    request.body_cut && h("p.advice.deny", `Only the start is shown. An approval covers all ${size}.`),
    request.headers.length > 0 &&
      h("details", h("summary", `Headers (${request.headers.length})`), h("div.mono", facts(request.headers))),
    h(
      "div.actions",
      button("button.primary", "Approve once", approve),
      button("button", "Grant for a time…", grant),
      button("button.danger", "Reject…", reject),
    ),
  );
}

const approve = (approval) => answer(approval, "approve", {}, "Approved.");

async function grant(approval) {
  const time = h("select", Object.entries(GRANTS).map(([value, label]) => h("option", { value }, label)));
  const scope = approval.rule ? ["under the rule ", h("b", text(approval.rule))] : "to this host";
  const what = h("p", "All that ", h("b", text(approval.sandbox)), " sends ", scope, " will go out unasked.");
  if (await ask("Grant for a time", [what, h("label", "For", time)], "Grant")) {
    await answer(approval, "approve", { for: time.value }, `Granted for ${GRANTS[time.value]}.`);
  }
}

async function reject(approval) {
  const reason = h("input", { maxLength: 250 });
  if (await ask("Reject this request", [h("label", "Reason, which the agent will read", reason)], "Reject", "danger")) {
    await answer(approval, "reject", { reason: reason.value }, "Rejected.");
  }
}

async function answer({ id }, verb, body, done) {
  try {
    await call("POST", `approvals/${id}/${verb}`, body);
    toast(done);
    $("approvals-title").focus({ preventScroll: true });
    await refresh();
  } catch (error) {
    toast(text(error.message));
  }
}
