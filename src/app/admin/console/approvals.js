// The approvals view: each held request in full, with buttons to approve, grant or reject.

import { call, get, needs, until } from "./api.js";
import { $, definitionList, duration, h, number, pill, showDialog, syncList, text, toast } from "./dom.js";

const MAX_SHOWN = 20;
/** A card ignores clicks for this long after it moves, since they were aimed at another card. */
const INERT_MS = 700;
const GRANTS = { "15m": "15 minutes", "1h": "1 hour", "8h": "8 hours" };

/** The details of the approvals on screen, by id. */
let detailsById = new Map();

export async function refresh() {
  const { items } = await get("approvals?limit=1000");
  $("waiting-count").textContent = $("waiting-badge").textContent = number(items.length);
  $("waiting-count").classList.toggle("ask", items.length > 0);
  $("waiting-badge").hidden = !items.length;
  document.title = items.length ? `(${items.length}) Keystile` : "Keystile";
  if ($("approvals-view").hidden) return;

  items.sort((a, b) => Date.parse(a.created_at) - Date.parse(b.created_at));
  const waiting = (await Promise.all(items.slice(0, MAX_SHOWN).map(fetchDetails))).filter((one) => one?.request);
  detailsById = new Map(waiting.map((approval) => [approval.id, approval]));
  rearrange(() => syncList($("approvals"), waiting, ({ id }) => id, card, (element, approval) => {
    element.querySelector("time").textContent = `expires in ${duration(until(approval.expires_at))}`;
  }));
  $("approvals-note").textContent = items.length > MAX_SHOWN ? `${items.length - MAX_SHOWN} more are waiting.` : "";
}

async function fetchDetails({ id }) {
  try {
    return detailsById.get(id) ?? (await get(`approvals/${id}`));
  } catch (error) {
    if (error.status !== 404) throw error;
  }
}

function rearrange(change) {
  const offsets = new Map([...$("approvals").children].map((card) => [card, card.offsetTop]));
  change();
  for (const card of $("approvals").children) {
    if (!offsets.size || offsets.get(card) === card.offsetTop) continue;
    card.inert = true;
    setTimeout(() => (card.inert = false), INERT_MS);
  }
}

function card(approval) {
  const { request } = approval;
  const button = (kind, label, act) => h(kind, label, needs("approve", approval.role), { onclick: () => act(approval) });
  const size = `${number(request.body_bytes)} bytes`;
  return h(
    "article.card.padded",
    h("div.byline", h("h2", text(approval.sandbox)), pill("idle", text(approval.role)), h("time.quiet")),
    h("p.mono.target", h("b", text(approval.method), " "), text(approval.url)),
    approval.message && h("p.advice.ask", text(approval.message)),
    definitionList([["Service", approval.service], ["Rule", approval.rule], ["Body", size]]),
    request.body && h("pre", text(request.body)),
    request.body_cut && h("p.advice.deny", `Only the start is shown. An approval covers all ${size}.`),
    request.headers.length > 0 &&
      h("details", h("summary", `Headers (${request.headers.length})`), h("div.mono", definitionList(request.headers))),
    h(
      "div.actions",
      button("button.primary", "Approve once", approve),
      button("button", "Grant for a time…", grant),
      button("button.danger", "Reject…", reject),
    ),
  );
}

const approve = (approval) => decide(approval, "approve", {}, "Approved.");

async function grant(approval) {
  const time = h("select", Object.entries(GRANTS).map(([value, label]) => h("option", { value }, label)));
  const scope = approval.rule ? ["under the rule ", h("b", text(approval.rule))] : "to this host";
  const what = h("p", "All that ", h("b", text(approval.sandbox)), " sends ", scope, " will go out unasked.");
  if (await showDialog("Grant for a time", [what, h("label", "For", time)], "Grant")) {
    await decide(approval, "approve", { for: time.value }, `Granted for ${GRANTS[time.value]}.`);
  }
}

async function reject(approval) {
  const reason = h("input", { maxLength: 250 });
  if (await showDialog("Reject this request", [h("label", "Reason, which the agent will read", reason)], "Reject", "danger")) {
    await decide(approval, "reject", { reason: reason.value }, "Rejected.");
  }
}

async function decide({ id }, verb, body, done) {
  try {
    await call("POST", `approvals/${id}/${verb}`, body);
    toast(done);
    $("approvals-title").focus({ preventScroll: true });
    await refresh();
  } catch (error) {
    toast(text(error.message));
  }
}
