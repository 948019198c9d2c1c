// Signing in by OpenID Connect: the authorization code flow, with PKCE.

import { call, get } from "./api.js";

const KEY = "keystile-sign-in";

const redirectUri = () => location.origin + location.pathname;

const base64url = (bytes) =>
  btoa(String.fromCharCode(...new Uint8Array(bytes))).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");

const random = () => base64url(crypto.getRandomValues(new Uint8Array(32)));

/** Leaves this page for the issuer's. */
export async function begin() {
  if (!isSecureContext) throw new Error("Single sign-on needs the console on https, or on localhost.");
  const settings = await get("oidc");
  const request = { state: random(), verifier: random(), view: location.hash };
  sessionStorage.setItem(KEY, JSON.stringify(request));
  const challenge = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(request.verifier));
  const url = new URL(settings.authorization_endpoint);
  const parameters = {
    response_type: "code",
    client_id: settings.client_id,
    scope: settings.scope,
    redirect_uri: redirectUri(),
    state: request.state,
    code_challenge: base64url(challenge),
    code_challenge_method: "S256",
  };
  for (const [name, value] of Object.entries(parameters)) url.searchParams.set(name, value);
  location.assign(url);
}

/** Resolves to the token if the issuer has just sent the browser back, and else to nothing. */
export async function finish() {
  const answer = new URLSearchParams(location.search);
  if (!answer.has("state")) return;
  const request = JSON.parse(sessionStorage.getItem(KEY));
  sessionStorage.removeItem(KEY);
  history.replaceState(null, "", location.pathname + (request?.view ?? ""));
  if (answer.get("state") !== request?.state) throw new Error("That sign-in did not begin in this tab. Try again.");
  if (!answer.has("code")) throw new Error(`The issuer refused the sign-in: ${answer.get("error")}.`);
  const grant = { code: answer.get("code"), code_verifier: request.verifier, redirect_uri: redirectUri() };
  return (await call("POST", "oidc/token", grant)).token;
}
