// The approvals view: each held request in full, with buttons to approve, grant or reject.

import { call, get, needs, until } from "./api.js";
import { $, definitionList, duration, h, number, once, pager, pill, sandboxLink, showDialog, syncList, text, toast } from "./dom.js";
import * as grants from "./grants.js";

/** A card ignores clicks for this long after it moves, since they were aimed at another card. */
const INERT_MS = 700;
const GRANTS = { "15m": "15 minutes", "1h": "1 hour", "8h": "8 hours" };

/** The details of the approvals on screen, by id. */
let detailsById = new Map();
/** All that wait, in the gateway's order. */
let items = [];
const pages = pager($("approvals-pager"), 20, () => show().catch((error) => toast(text(error.message))));

export async function refresh() {
  ({ items } = await get("approvals?limit=1000"));
  $("waiting-count").textContent = $("waiting-badge").textContent = number(items.length);
  $("waiting-count").classList.toggle("ask", items.length > 0);
  $("waiting-badge").hidden = !items.length;
  document.title = items.length ? `(${items.length}) Keystile` : "Keystile";
  if (!$("approvals-view").hidden) await Promise.all([show(), grants.refresh()]);
}

async function show() {
  const page = pages.slice(items, "");
  $("reject-all").hidden = items.length < 2;
  const waiting = (await Promise.all(page.map(fetchDetails))).filter((one) => one?.request);
  detailsById = new Map(waiting.map((approval) => [approval.id, approval]));
  rearrange(() => syncList($("approvals"), waiting, ({ id }) => id, card, (element, approval) => {
    element.querySelector("time").textContent = `expires in ${duration(until(approval.expires_at))}`;
    element.querySelector(".client-left").hidden = page.find(({ id }) => id === approval.id).client_waits;
  }));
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
  const answer = once((act) => act(approval));
  const button = (kind, label, act) => h(kind, label, needs("approve", approval.role), { onclick: () => answer(act) });
  const size = `${number(request.body_bytes)} bytes`;
  return h(
    "article.card.padded",
    h("div.byline", h("h2", sandboxLink(approval.sandbox_id, approval.sandbox)), pill("idle", text(approval.role)), h("time.quiet")),
    h("p.mono.target", h("b", text(approval.method), " "), text(approval.url)),
    h("p.advice.idle.client-left", { hidden: true }, "Its client has stopped waiting. An answer applies if it sends the request again."),
    approval.message && h("p.advice.ask", text(approval.message)),
    definitionList([["Service", approval.service], ["Rule", approval.rule], ["Body", size]]),
    request.body && h("pre", { tabIndex: 0 }, text(request.body)),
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

const reasonField = (input) => h("label", "Reason, which the agent will read", input);

async function reject(approval) {
  const reason = h("input", { maxLength: 250 });
  const what = h("p.mono", text(`${approval.method} ${approval.url.slice(0, 200)}`), " from ", h("b", text(approval.sandbox)));
  if (await showDialog("Reject this request", [what, reasonField(reason)], "Reject", "danger")) {
    await decide(approval, "reject", { reason: reason.value }, "Rejected.");
  }
}

/** Only those that were waiting when the dialog opened. */
async function rejectSeveral() {
  const groups = [items, ...Map.groupBy(items, (approval) => approval.sandbox_id).values()];
  const label = (group, index) => (index ? `${group.length} of ${group[0].sandbox}` : `All ${group.length}`);
  const which = h("select", groups.map((group, index) => h("option", label(group, index))));
  const reason = h("input", { maxLength: 250 });
  if (!(await showDialog("Reject several", [h("label", "Requests", which), reasonField(reason)], "Reject", "danger"))) return;
  const ids = groups[which.selectedIndex].map(({ id }) => id);
  await send("approvals/reject", { ids, reason: reason.value }, (reply) => `Rejected ${reply.items.length}.`);
}

const decide = ({ id }, verb, body, done) => send(`approvals/${id}/${verb}`, body, () => done);

async function send(path, body, describe) {
  try {
    toast(describe(await call("POST", path, body)));
    $("approvals-title").focus({ preventScroll: true });
    await refresh();
  } catch (error) {
    toast(text(error.message));
  }
}

$("reject-all").onclick = once(rejectSeveral);
