// The state of each secret's leases.

import { get, until } from "./api.js";
import { $, duration, h, number, pill, text, time } from "./dom.js";

export async function refresh() {
  const { items, next } = await get("secrets?limit=1000");
  $("secrets").replaceChildren(...items.map(row));
  const note = next ? "The first 1,000, by name." : "";
  $("secrets-note").textContent = items.length ? note : "The policy has no secrets.";
}

function row(secret) {
  return h(
    "tr",
    h("td", h("b", text(secret.name))),
    h("td.wide", state(secret), secret.failing_since && h("p.bad", "Since ", time(secret.failing_since), text(secret.error && `: ${secret.error}`))),
    h("td.number.minor", number(secret.leases)),
    h("td.number.minor", secret.uses === null ? "–" : number(secret.uses)),
    h("td.number", secret.usable_until ? duration(until(secret.usable_until)) : secret.leases ? "No end" : "–"),
  );
}

function state({ leases, failing }) {
  if (failing) return leases ? pill("ask", "Refresh failing") : pill("deny", "Unavailable");
  return leases ? pill("allow", "Ready") : pill("idle", "Fetched when needed");
}
