// Searches the audit log, and shows what stands out in it. The address holds the search.

import { get } from "./api.js";
import { $, bytes, h, number, sandboxLink, table, text, time } from "./dom.js";
import { isHeld, pages } from "./records.js";

const MAX_RANKED = 5;
const form = $("history-form");

export async function open(query) {
  for (const field of form.querySelectorAll("[name]")) field.value = query.get(field.name) ?? "";
  $("history-results").replaceChildren(h("p.note", "Searching…"));
  $("outliers").replaceChildren();
  const hash = location.hash;
  const events = [["event", "request"], ["event", "approval"]];
  const isShown = (record) => record.event === "request" || isHeld(record);
  try {
    const results = await pages("history", [...query, ...events], isShown);
    if (hash !== location.hash) return;
    $("history-results").replaceChildren(...results);
    const summary = await get(`requests/summary?${query}`);
    if (hash === location.hash) $("outliers").replaceChildren(...outliers(summary));
  } catch (error) {
    if (error.status !== 400) throw error;
    $("history-results").replaceChildren(h("p.advice.deny", text(error.message)));
  }
}

function outliers(summary) {
  const who = (row) => sandboxLink(row.sandbox_id, row.sandbox);
  const amount = (row, value) => (row.measure === "bytes_sent" ? bytes(value) : `${number(value)} requests`);
  const ranking = (id, title, rows, columns) => table(id, title, rows.slice(0, MAX_RANKED), columns);
  return [
    ranking("senders", "Most sent", summary.senders, { Sandbox: who, Sent: (row) => bytes(row.bytes_sent) }),
    ranking("busiest", "Most requests", summary.sandboxes.filter((row) => row.sandbox_id), {
      Sandbox: who,
      Requests: (row) => number(row.requests),
    }),
    ranking("unusual", "Far from their role's usual", summary.unusual, {
      Sandbox: who,
      Amount: (row) => amount(row, row.amount),
      Usual: (row) => amount(row, row.usual),
    }),
    ranking("new-hosts", "Hosts new to a role", summary.new_hosts, {
      Host: (row) => [text(row.host), row.refused === row.requests ? " (refused)" : ""],
      Role: (row) => text(row.role),
      "First by": who,
    }),
    ...partialNote(summary),
  ];
}

export function partialNote(summary) {
  if (!summary.next) return [];
  return [h("p.note", "These figures go back only to ", time(summary.first), ". Narrow the search to see earlier ones.")];
}

form.onsubmit = (event) => {
  event.preventDefault();
  const typed = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
  const query = new URLSearchParams(typed.filter(([, value]) => value));
  const hash = `#history?${query}`;
  if (hash === location.hash) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = hash;
};
