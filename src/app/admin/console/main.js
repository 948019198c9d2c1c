// Signing in, moving between views, and refreshing the visible one.

import { get, session } from "./api.js";
import * as approvals from "./approvals.js";
import { $ } from "./dom.js";
import * as explain from "./explain.js";
import * as pastRequests from "./history.js";
import * as oidc from "./oidc.js";
import * as sandbox from "./sandbox.js";
import * as sandboxes from "./sandboxes.js";
import * as secrets from "./secrets.js";
import * as traffic from "./traffic.js";

/** A view may have `open(query)`, called when the address changes, and `refresh()`, called in turn. */
const VIEWS = new Map(Object.entries({ traffic, history: pastRequests, approvals, sandboxes, sandbox, secrets, explain }));
const SIGNED_OUT = "keystile-signed-out";
/** After this long without an answer, the page says so. */
const SLOW_MS = 2500;
const POLL_MS = 1500;
const HIDDEN_POLL_MS = 10_000;

let current = "traffic";
let wake = () => {};
/** Why the current view could not be opened. */
let openError;

/** A link carries its token after `#`, which browsers send to no server. */
function takeLinkedToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    session.token = token;
    history.replaceState(null, "", location.pathname);
  }
  return token;
}

async function signIn() {
  try {
    const operator = await get("operator");
    session.roles = operator.roles;
    $("operator").textContent = operator.name;
    $("operator").title = `Rights: ${operator.rights.join(", ")}. Roles: ${operator.roles.view?.join(", ") ?? "all"}`;
    const lacking = ["approve", "manage"].filter((right) => !operator.rights.includes(right));
    for (const right of lacking) $(`lacks-${right}`).hidden = false;
  } catch (error) {
    if (error.status === 401) session.token = null;
    return showSignIn(error.status === 401 ? "That is not an operator's token." : error.message);
  }
  $("token").value = "";
  $("sign-in").hidden = true;
  if ($("app").hidden) {
    $("app").hidden = false;
    showView();
    poll();
  }
}

function showSignIn(message) {
  $("sign-in").hidden = false;
  $("sign-in-error").textContent = message;
  $("token").focus();
  $("token").select();
  // The issuer may be down, which the button then says.
  const show = (enabled) => ($("single-sign-on").hidden = !enabled);
  get("oidc").then((settings) => show(settings.enabled), (error) => show(error.status === 502));
}

/** Reloading the page discards all the data that it has fetched. */
function signOut(why) {
  sessionStorage.setItem(SIGNED_OUT, why);
  session.token = null;
  location.reload();
}

function showView() {
  const [, name, query] = /^#?([^?]*)(.*)/.exec(location.hash);
  current = VIEWS.has(name) ? name : "traffic";
  for (const view of VIEWS.keys()) $(`${view}-view`).hidden = view !== current;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${current}` ? "page" : null;
  }
  $("dialog").close();
  openError = undefined;
  if (!$("app").hidden) VIEWS.get(current).open?.(new URLSearchParams(query)).catch((error) => (openError = error));
}

function showTrouble(why) {
  $("trouble").hidden = !why;
  $("trouble").textContent = why ? `Not up to date. ${why[0].toUpperCase()}${why.slice(1)}` : "";
}

async function poll() {
  for (;;) {
    const shown = current;
    // Approvals are counted in every view, and in the title of a hidden tab.
    const views = new Set(document.hidden ? [approvals] : [approvals, VIEWS.get(shown)]);
    const slow = setTimeout(() => showTrouble("The gateway is not answering."), SLOW_MS);
    const results = await Promise.allSettled([...views].map((view) => view.refresh?.()));
    clearTimeout(slow);
    const error = results.find((result) => result.reason)?.reason ?? openError;
    if (error?.status === 401) return signOut(`You were signed out: ${error.message}.`);
    showTrouble(error?.message);
    if (shown !== current) continue;
    await new Promise((resolve) => {
      wake = resolve;
      setTimeout(resolve, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
    });
  }
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const token = $("token").value.trim();
  if (!/^[!-~]+$/.test(token)) return showSignIn("A token is one word of ASCII characters.");
  session.token = token;
  signIn();
};
$("single-sign-on").onclick = () => oidc.begin().catch((error) => showSignIn(error.message));
$("sign-out").onclick = () => signOut("");
addEventListener("hashchange", () => {
  if (takeLinkedToken()) return location.reload();
  showView();
  wake();
});
document.addEventListener("visibilitychange", () => wake());
addEventListener("keydown", (event) => {
  if (event.key !== "/" || current !== "traffic" || event.target.matches("input, select")) return;
  event.preventDefault();
  $("search").focus();
});

takeLinkedToken();
oidc.finish().then(
  (token) => {
    session.token = token ?? session.token;
    const why = sessionStorage.getItem(SIGNED_OUT) ?? "";
    sessionStorage.removeItem(SIGNED_OUT);
    return session.token ? signIn() : showSignIn(why);
  },
  (error) => showSignIn(error.message),
);
