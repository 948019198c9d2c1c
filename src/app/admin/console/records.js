// Audit records as table rows, for live traffic, history and a sandbox's timeline.

import { get } from "./api.js";
import { bytes, definitionList, h, link, number, once, pill, sandboxLink, showDialog, text, time } from "./dom.js";

const LABELS = { allow: "Allowed", deny: "Refused", ask: "Approved", observe: "Observed", held: "Held" };
const HEADINGS = ["Time", "Verdict", "Sandbox", "Request", "Rule or reason", "Secret", "Status"];
/** What an event's row says about it. */
const EVENT_FIELDS = ["action", "secret", "service", "rule", "path", "sql", "operator", "reason"];
const HIDDEN_FIELDS = ["v", "instance", "seq", "hash", "time"];

export const isHeld = (record) => record.event === "approval" && record.action === "requested";

/** A held request that never went out has a code, and counts as refused. */
const verdictOf = (record) => (isHeld(record) ? "held" : record.code ? "deny" : record.verdict);
export const labelOf = (record) => LABELS[verdictOf(record)];
export const keyOf = (record) => `${record.instance} ${record.seq}`;

export function makeTable(container, id) {
  const body = h("tbody", { id });
  container.append(h("table.records", h("thead", h("tr", HEADINGS.map((name) => h("th", name)))), body));
  return body;
}

export function row(record) {
  const isRequest = record.event === "request" || isHeld(record);
  const what = isRequest
    ? [h("span.method", text(record.method)), text(record.host), h("span.quiet", text(record.path))]
    : text(EVENT_FIELDS.map((field) => record[field]).filter(Boolean).join(" "));
  const open = () => (record.event === "request" ? showRequest(record) : showEvent(record));
  const id = record.sandbox_id ?? record.claimed_id;
  return h(
    "tr",
    h("td.quiet", time(record.time)),
    h("td", isRequest ? pill(verdictOf(record), labelOf(record)) : pill("idle", text(record.event))),
    h("td", id ? sandboxLink(id, record.sandbox ?? `claims to be ${id}`) : text(record.client)),
    h("td", h("button.plain", { onclick: open }, h("span.mono", what))),
    h(record.code ? "td.bad" : "td", isRequest && text(record.approver ? `by ${record.approver}` : (record.rule ?? record.code))),
    h("td.quiet", isRequest && text(record.secret)),
    h("td.number.quiet", String(record.status ?? "")),
  );
}

function showEvent(record) {
  const fields = Object.entries(record).filter(([name]) => !HIDDEN_FIELDS.includes(name));
  const shown = fields.map(([name, value]) => [name, value && typeof value === "object" ? JSON.stringify(value) : value]);
  showDialog(isHeld(record) ? "Held request" : "Record", [definitionList([["Time", time(record.time)], ...shown])]);
}

function showRequest(request) {
  const { method, scheme, host, port, path, role } = request;
  const url = scheme ? `${scheme}://${host}:${port}${path ?? "/"}` : `${host}:${port}`;
  const explain = host && link("explain", { method, url, role: role ?? "" }, "Explain this request");
  const sent = (request.bytes_head ?? 0) + (request.bytes_up ?? 0);
  showDialog(`${labelOf(request)} request`, [
    request.message && h("p.advice.deny", text(request.message)),
    definitionList([
      ["Time", time(request.time)],
      ["Sandbox", request.sandbox],
      ["Role", role],
      ["Client", request.client],
      ["Program", request.program],
      ["Method", method],
      ["Host", host && `${host}:${port}`],
      ["Path", path],
      ["Service", request.service],
      ["Rule", request.rule],
      ["Reason", request.code ?? request.error],
      ["Secret", request.secret],
      ["Approval", request.approval],
      ["Approved by", request.approver],
      ["Status", request.status],
      ["Bytes", request.code ? null : `${bytes(sent)} sent, ${bytes(request.bytes_down ?? 0)} received`],
      ["Took", request.duration_ms == null ? null : `${number(request.duration_ms)} ms`],
      ["Secrets masked", request.masked || null],
      ["Tokens", request.tokens],
      ["Spend", request.spend],
      ["Id", request.id],
    ]),
    explain && h("p", explain),
  ]);
}

/** The elements that show what `query` finds, newest first, a page at a time. */
export async function pages(id, query, isShown = () => true) {
  const [card, note] = [h("div.scroll"), h("span.quiet", { role: "status" })];
  const [body, older] = [makeTable(card, id), h("button", "Older")];
  const gaps = h("div.gaps");
  let next = "";
  let skipped = 0;
  async function load() {
    const page = await get(`requests?${new URLSearchParams([...query, ["after", next]])}`);
    next = page.next;
    skipped += page.skipped_lines;
    body.append(...page.items.filter(isShown).map(row));
    const unreadable = skipped ? [`${number(skipped)} lines of the log cannot be read.`] : [];
    gaps.replaceChildren(...[...page.gaps, ...unreadable].map((gap) => h("p.advice.ask", text(gap))));
    const count = body.children.length;
    note.textContent = next ? `The latest ${number(count)}.` : count ? `${number(count)} in all.` : "No record matches.";
    older.hidden = !next;
  }
  older.onclick = once(() => load().catch((error) => (note.textContent = error.message)));
  await load();
  return [gaps, h("div.card", card, h("div.pager", note, older))];
}
