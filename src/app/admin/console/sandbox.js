// One sandbox, from the audit log, so also after its end.

import { get } from "./api.js";
import { $, bytes, h, number, pill, table, text } from "./dom.js";
import { partialNote } from "./history.js";
import { pages } from "./records.js";
import { budget, revokeButton, state } from "./sandboxes.js";

export async function open(query) {
  const [id, hash] = [query.get("id") ?? "", location.hash];
  $("sandbox-view").replaceChildren(h("p.note", "Searching…"));
  const [current, summary, timeline] = await Promise.all([
    // Its history is worth showing even while the store is down.
    get(`sandboxes/${encodeURIComponent(id)}`).catch((error) => ({ error })),
    get(`requests/summary?${new URLSearchParams({ sandbox: id })}`),
    pages("timeline", [["sandbox", id], ["event", "all"]]),
  ]);
  if (hash !== location.hash) return;
  const logged = summary.sandboxes.find((row) => row.sandbox);
  const { total } = summary;
  const tile = (label, value) => h("div.card.tile", h("span", label), h("b", value));
  const status = current.error ? pill("idle", current.error.status === 404 ? "Ended" : "State unknown") : state(current);
  $("sandbox-view").replaceChildren(
    h(
      "div.byline",
      h("h1", text(current.name ?? logged?.sandbox ?? id)),
      h("span.quiet", text(current.role ?? logged?.role)),
      status,
      h("span", current.state === "live" && revokeButton(current, () => open(query))),
    ),
    h(
      "div.tiles",
      tile(`Requests (${number(total.refused)} refused)`, number(total.requests)),
      tile("Sent", bytes(total.bytes_sent)),
      tile("Received", bytes(total.bytes_down)),
      tile("Spend", String(total.spend)),
    ),
    h("div.budgets", (current.limits ?? []).map(budget)),
    table("sandbox-hosts", "Hosts", summary.hosts, {
      Host: (row) => text(row.host),
      Requests: (row) => number(row.requests),
      Sent: (row) => bytes(row.bytes_sent),
    }),
    ...partialNote(summary),
    h("h2", "Timeline"),
    ...timeline,
  );
}
