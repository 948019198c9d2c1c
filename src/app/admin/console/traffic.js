// The first view: the chart, the most refused hosts, and requests as they arrive.

import { get, session } from "./api.js";
import { draw } from "./chart.js";
import { $, h, meter, number, syncList, text } from "./dom.js";
import { isHeld, keyOf, labelOf, makeTable, row } from "./records.js";

const MAX_KEPT = 5000;
const MAX_SHOWN = 100;
const SEARCHED_FIELDS = ["sandbox", "role", "service", "method", "host", "path", "rule", "code", "secret", "program", "id"];

const body = makeTable($("requests-table"), "requests");
/** By id, oldest first. Each gains the fields of its `response` when that arrives. */
const requests = new Map();
/** The gateway's process, in whose records `cursor` counts. */
let process;
let cursor = 0;
let missed = 0;
let summary;
/** While paused, a snapshot of the requests. */
let frozen = null;

export async function refresh() {
  const [records, latest] = await Promise.all([get(`traffic?after=${cursor}`), get("traffic/summary")]);
  const hasRestarted = cursor > 0 && records.process !== process;
  process = records.process;
  if (hasRestarted) {
    cursor = 0;
    return refresh();
  }
  if (cursor) missed += records.missed;
  cursor = records.next;
  for (const record of records.items) {
    if (record.event === "request") requests.set(record.id, record);
    if (isHeld(record)) requests.set(record.approval, record);
    if (record.event === "response" && requests.has(record.id)) {
      const { status, bytes_up, bytes_down, duration_ms, masked, tokens, spend, code: error } = record;
      Object.assign(requests.get(record.id), { status, bytes_up, bytes_down, duration_ms, masked, tokens, spend, error });
    }
  }
  for (const id of requests.keys()) if (requests.size > MAX_KEPT) requests.delete(id);
  summary = latest;
  session.skew = Date.parse(summary.time) - Date.now();
  showSummary();
  showRequests();
}

function showSummary() {
  if (!summary) return;
  draw(summary, Number($("span").value));
  const hosts = summary.refused_hosts;
  const make = ({ host }) => h("button.plain.host", { onclick: () => filter(host, "Refused") });
  syncList($("hosts"), hosts, ({ host }) => host, make, (button, { host, count }) => {
    const bar = meter("deny", count / hosts[0].count);
    button.replaceChildren(h("span.mono", text(host)), h("span.quiet", number(count)), bar);
  });
}

function filter(words, verdict) {
  $("search").value = words;
  $("verdict").value = verdict;
  showRequests();
}

function showRequests() {
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const verdict = $("verdict").value;
  const matches = (request) => {
    const fields = SEARCHED_FIELDS.map((field) => request[field]).join(" ").toLowerCase();
    const sameVerdict = !verdict || labelOf(request) === verdict;
    return sameVerdict && words.every((word) => fields.includes(word));
  };
  const all = frozen ?? [...requests.values()];
  const found = all.filter(matches).reverse();
  syncList(body, found.slice(0, MAX_SHOWN), keyOf, row, (element, request) => {
    element.lastChild.textContent = request.status ?? "";
  });
  $("requests-note").textContent = [
    !all.length && "No requests yet since the gateway started. They appear here as they arrive.",
    all.length && !found.length && "No recent request matches.",
    found.length > MAX_SHOWN && `The latest ${MAX_SHOWN} of ${number(found.length)}.`,
    missed && `${number(missed)} records passed unseen.`,
  ].filter(Boolean).join(" ");
}

$("span").onchange = showSummary;
$("search").oninput = $("verdict").onchange = showRequests;
$("pause").onclick = () => {
  frozen = frozen ? null : [...requests.values()];
  $("pause").textContent = frozen ? "Resume" : "Pause";
  showRequests();
};
