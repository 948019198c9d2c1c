// Sandboxes, their use of each limit, and revoking one.

import { call, get, needs, until } from "./api.js";
import { $, duration, h, meter, pill, showDialog, syncList, text, toast } from "./dom.js";

const PAGE_SIZE = 50;
const STATES = { live: ["allow", "Live"], revoked: ["deny", "Revoked"], expired: ["idle", "Expired"] };
const AMOUNT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** The `after` cursor of each page up to the current one. */
const pages = [""];
let next = null;

export async function refresh() {
  const after = pages.at(-1);
  const page = await get(`sandboxes?${new URLSearchParams({ limit: PAGE_SIZE, after })}`);
  if (after !== pages.at(-1)) return;
  next = page.next;
  syncList($("sandboxes"), page.items, ({ id, state }) => `${id} ${state}`, row, (element, sandbox) => {
    const live = sandbox.state === "live";
    const budgets = sandbox.limits.length ? sandbox.limits.map(budget) : [h("span.quiet", "No limits")];
    element.querySelector(".budgets").replaceChildren(...(live ? budgets : []));
    const expires = sandbox.expires_at ? `in ${duration(until(sandbox.expires_at))}` : "never";
    element.querySelector("time").textContent = live ? expires : "";
  });
  const none = pages.length === 1 && !page.items.length;
  $("sandboxes-note").textContent = none
    ? "No sandboxes yet. With roles in the policy, “keystile sandbox create” makes one."
    : `${page.items.length} on page ${pages.length}, by name`;
  $("previous").hidden = $("next").hidden = pages.length === 1 && !next;
  $("previous").disabled = pages.length === 1;
  $("next").disabled = !next;
}

function row(sandbox) {
  const labels = Object.entries(sandbox.labels).map(([key, value]) => `${key}=${value}`);
  const button = h("button.danger", "Revoke…", needs("manage", sandbox.role), { onclick: () => revoke(sandbox) });
  return h(
    "tr",
    h("td", h("b", text(sandbox.name)), h("div.quiet", text(labels.join(" ")))),
    h("td", text(sandbox.role)),
    h("td", pill(...STATES[sandbox.state])),
    h("td", h("div.budgets")),
    h("td.quiet", h("time")),
    h("td.number", sandbox.state === "live" && button),
  );
}

function budget({ limit, on, scope, per, used, max, summary }) {
  const part = max ? used / max : 1;
  const tone = part >= 0.95 ? "deny" : part >= 0.75 ? "ask" : "allow";
  const amount = (value) =>
    limit === "spend" ? value.toFixed(2) : AMOUNT.format(value).replace(/B$/, "G") + (limit === "upload" ? "B" : "");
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

async function revoke(sandbox) {
  const effect = h("p", "Its open requests and its children end at once, and its token stops working.");
  if (!(await showDialog(["Revoke ", text(sandbox.name), "?"], [effect], "Revoke", "danger"))) return;
  try {
    await call("DELETE", `sandboxes/${encodeURIComponent(sandbox.id)}`);
    toast("Revoked ", text(sandbox.name), ".");
    await refresh();
  } catch (error) {
    toast(text(error.message));
  }
}

function changePage(change) {
  change();
  $("previous").disabled = $("next").disabled = true;
  refresh().catch((error) => toast(text(error.message)));
}

$("previous").onclick = () => changePage(() => pages.pop());
$("next").onclick = () => changePage(() => pages.push(next));
