// Signing in, moving between views, and refreshing the visible one.

import { get, session } from "./api.js";
import * as approvals from "./approvals.js";
import { $ } from "./dom.js";
import * as explain from "./explain.js";
import * as oidc from "./oidc.js";
import * as sandboxes from "./sandboxes.js";
import * as secrets from "./secrets.js";
import * as traffic from "./traffic.js";

const VIEWS = new Map(Object.entries({ traffic, approvals, sandboxes, secrets, explain }));
const POLL_MS = 1500;
const HIDDEN_POLL_MS = 10_000;

let current = "traffic";
let wake = () => {};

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
function signOut() {
  session.token = null;
  location.reload();
}

function showView() {
  const name = location.hash.slice(1);
  current = VIEWS.has(name) ? name : "traffic";
  for (const view of VIEWS.keys()) $(`${view}-view`).hidden = view !== current;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${current}` ? "page" : null;
  }
}

async function poll() {
  for (;;) {
    const shown = current;
    // Approvals are counted in every view, and in the title of a hidden tab.
    const views = new Set(document.hidden ? [approvals] : [approvals, VIEWS.get(shown)]);
    const results = await Promise.allSettled([...views].map((view) => view.refresh()));
    const error = results.find((result) => result.reason)?.reason;
    if (error?.status === 401) return signOut();
    $("trouble").hidden = !error;
    $("trouble").textContent = error ? `Not up to date. ${error.message}` : "";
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
$("sign-out").onclick = signOut;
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
    return session.token ? signIn() : showSignIn("");
  },
  (error) => showSignIn(error.message),
);
