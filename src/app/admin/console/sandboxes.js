// Sandboxes, their use of each limit, and revoking one.

import { call, get, needs, until } from "./api.js";
import { $, bytes, duration, h, meter, number, pager, pill, sandboxLink, showDialog, syncList, text, toast } from "./dom.js";

const MAX_LOADED = 10_000;
/** The list is loaded again after this long for each sandbox in it. */
const RELOAD_MS_EACH = 5;
const STATES = { live: ["allow", "Live"], revoked: ["deny", "Revoked"], expired: ["idle", "Expired"] };
const COUNT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const MONEY = new Intl.NumberFormat("en", { maximumFractionDigits: 2, maximumSignificantDigits: 3, roundingPriority: "morePrecision" });

const usedPart = ({ used, max }) => (max ? used / max : 1);
const fullest = (sandbox) => Math.max(0, ...sandbox.limits.map(usedPart));
const ORDERS = {
  name: () => 0,
  role: (a, b) => a.role.localeCompare(b.role),
  newest: (a, b) => b.created_at.localeCompare(a.created_at),
  budget: (a, b) => fullest(b) - fullest(a),
};

const pages = pager($("sandboxes-pager"), 50, show);
let all = [];
let reloadAt = 0;

export async function refresh() {
  if (Date.now() < reloadAt) return show();
  const loaded = [];
  for (let after = ""; after !== null && loaded.length < MAX_LOADED; ) {
    const page = await get(`sandboxes?${new URLSearchParams({ limit: 1000, after })}`);
    loaded.push(...page.items);
    after = page.next;
  }
  all = loaded;
  reloadAt = Date.now() + all.length * RELOAD_MS_EACH;
  show();
}

const labelsOf = (sandbox) => Object.entries(sandbox.labels).map(([key, value]) => `${key}=${value}`).join(" ");

function show() {
  const words = $("sandbox-search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (sandbox) => {
    const fields = [sandbox.name, sandbox.id, sandbox.role, labelsOf(sandbox)].join(" ").toLowerCase();
    return words.every((word) => fields.includes(word));
  };
  const found = all.filter(matches).sort(ORDERS[$("sandbox-order").value]);
  const none = all.length ? "No sandbox matches." : "No sandboxes yet. With roles in the policy, “keystile sandbox create” makes one.";
  const key = ({ id, state, suspended }) => `${id} ${state} ${suspended}`;
  syncList($("sandboxes"), pages.slice(found, none), key, row, (element, sandbox) => {
    const live = sandbox.state === "live";
    const budgets = sandbox.limits.length ? sandbox.limits.map(budget) : [h("span.quiet", "No limits")];
    element.querySelector(".budgets").replaceChildren(...(live ? budgets : []));
    const expires = sandbox.expires_at ? `${duration(until(sandbox.expires_at))} left` : "No end";
    element.querySelector("time").textContent = live ? expires : "";
  });
  $("sandboxes-total").textContent = all.length < MAX_LOADED ? `${number(all.length)} in all` : `The first ${number(all.length)}`;
}

export const state = (sandbox) =>
  sandbox.state === "live" && sandbox.suspended ? pill("ask", "Suspended") : pill(...STATES[sandbox.state]);

export const revokeButton = (sandbox, then) =>
  h("button.danger", "Revoke…", needs("manage", sandbox.role), { onclick: () => revoke(sandbox, then) });

function row(sandbox) {
  return h(
    "tr",
    h("td.name", h("b", sandboxLink(sandbox.id, sandbox.name)), h("div.quiet", text(labelsOf(sandbox)))),
    h("td", text(sandbox.role)),
    h("td", state(sandbox)),
    h("td.wide", h("div.budgets")),
    h("td.quiet", h("time")),
    h("td.number", sandbox.state === "live" && revokeButton(sandbox, refresh)),
  );
}

export function budget({ limit, on, scope, per, used, max, summary }) {
  const part = usedPart({ used, max });
  const tone = part >= 0.95 ? "deny" : part >= 0.75 ? "ask" : "allow";
  const amount = { spend: MONEY.format, upload: bytes }[limit] ?? COUNT.format;
  const owner = /^(?:service|rule) (.*)/.exec(on)?.[1];
  const name = [owner, limit, per && `/ ${per}`, scope === "all" && "(shared)"].filter(Boolean).join(" ");
  return h(
    "div.budget",
    { title: summary },
    h("span.quiet", text(name)),
    h("span", `${amount(used)} of ${amount(max)}`),
    meter(tone, part),
  );
}

async function revoke(sandbox, then) {
  const effect = h("p", "Its open requests and its children end at once, and its token stops working.");
  if (!(await showDialog(["Revoke ", text(sandbox.name), "?"], [effect], "Revoke", "danger"))) return;
  try {
    await call("DELETE", `sandboxes/${encodeURIComponent(sandbox.id)}`);
    toast("Revoked ", text(sandbox.name), ".");
    reloadAt = 0;
    await then();
  } catch (error) {
    toast(text(error.message));
  }
}

$("sandbox-search").oninput = $("sandbox-order").onchange = pages.restart;
