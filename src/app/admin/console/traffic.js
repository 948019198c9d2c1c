// The first view: the chart, the most refused hosts, and requests as they arrive.

import { get, session } from "./api.js";
import { draw } from "./chart.js";
import { $, definitionList, h, meter, number, pill, showDialog, syncList, text } from "./dom.js";

const MAX_KEPT = 5000;
const MAX_SHOWN = 100;
const LABELS = { allow: "Allowed", deny: "Refused", ask: "Approved", observe: "Observed" };
const SEARCHED_FIELDS = ["sandbox", "role", "service", "method", "host", "path", "rule", "code", "secret", "program", "id"];

/** By id, oldest first. Each gains its `response` when that arrives. */
const requests = new Map();
let cursor = 0;
let missed = 0;
let summary;
/** While paused, a snapshot of the requests. */
let frozen = null;

export async function refresh() {
  const [records, latest] = await Promise.all([get(`traffic?after=${cursor}`), get("traffic/summary")]);
  if (cursor) missed += records.missed;
  cursor = records.next;
  for (const record of records.items) {
    if (record.event === "request") requests.set(record.id, record);
    if (record.event === "response" && requests.has(record.id)) requests.get(record.id).response = record;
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

/** A held request that never went out has a code, and counts as refused. */
const verdictOf = (request) => (request.code ? "deny" : request.verdict);

function showRequests() {
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const verdict = $("verdict").value;
  const matches = (request) => {
    const fields = SEARCHED_FIELDS.map((field) => request[field]).join(" ").toLowerCase();
    const sameVerdict = !verdict || LABELS[verdictOf(request)] === verdict;
    return sameVerdict && words.every((word) => fields.includes(word));
  };
  const all = frozen ?? [...requests.values()];
  const found = all.filter(matches).reverse();
  syncList($("requests"), found.slice(0, MAX_SHOWN), (request) => request.id, row, (element, request) => {
    element.lastChild.textContent = request.response?.status ?? "";
  });
  $("requests-note").textContent = [
    !all.length && "No requests yet. They appear here as they arrive.",
    all.length && !found.length && "No recent request matches.",
    found.length > MAX_SHOWN && `The latest ${MAX_SHOWN} of ${number(found.length)}.`,
    missed && `${number(missed)} records passed unseen; the audit log has them.`,
  ].filter(Boolean).join(" ");
}

function row(request) {
  const verdict = verdictOf(request);
  const target = [h("span.method", text(request.method)), text(request.host), h("span.quiet", text(request.path))];
  const open = h("button.plain", { onclick: () => showDetails(request) }, h("span.mono", target));
  return h(
    "tr",
    h("td.quiet", new Date(request.time).toLocaleTimeString("en-GB")),
    h("td", pill(verdict, LABELS[verdict])),
    h("td", text(request.sandbox ?? request.client)),
    h("td", open),
    h(request.code ? "td.bad" : "td", text(request.rule ?? request.code)),
    h("td.quiet", text(request.secret)),
    h("td.number.quiet"),
  );
}

function showDetails(request) {
  const { response } = request;
  const verdict = LABELS[verdictOf(request)];
  showDialog(`${verdict} request`, [definitionList([
    ["Time", request.time],
    ["Sandbox", request.sandbox],
    ["Role", request.role],
    ["Client", request.client],
    ["Program", request.program],
    ["Method", request.method],
    ["Host", request.host && `${request.host}:${request.port}`],
    ["Path", request.path],
    ["Service", request.service],
    ["Rule", request.rule],
    ["Reason", request.code ?? response?.code],
    ["Secret", request.secret],
    ["Approval", request.approval],
    ["Status", response?.status],
    ["Bytes", response && `${number(response.bytes_up)} up, ${number(response.bytes_down)} down`],
    ["Took", response && `${number(response.duration_ms)} ms`],
    ["Secrets masked", response?.masked || null],
    ["Tokens", response?.tokens],
    ["Spend", response?.spend],
    ["Id", request.id],
  ])]);
}

$("span").onchange = showSummary;
$("search").oninput = $("verdict").onchange = showRequests;
$("pause").onclick = () => {
  frozen = frozen ? null : [...requests.values()];
  $("pause").textContent = frozen ? "Resume" : "Pause";
  showRequests();
};
