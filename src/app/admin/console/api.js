// The admin API. The token lives in this tab's storage, which, unlike a cookie, no other port of
// the host can read and no other site can make the browser send.

const KEY = "keystile-token";

export const session = {
  /** For each right, the roles for which the operator has it; null is every role. */
  roles: {},
  /** The gateway's clock minus the browser's, in milliseconds. */
  skew: 0,
  get token() {
    return sessionStorage.getItem(KEY);
  },
  set token(value) {
    if (value) sessionStorage.setItem(KEY, value);
    else sessionStorage.removeItem(KEY);
  },
};

export const until = (time) => Date.parse(time) - Date.now() - session.skew;

/** Properties that disable a button if the operator lacks the right. The gateway enforces it. */
export function needs(right, role) {
  const roles = session.roles[right];
  const has = roles === null || roles?.includes(role);
  return has ? {} : { disabled: true, title: `Needs the right “${right}”` };
}

export async function call(method, path, body) {
  const response = await fetch(`../v1/${path}`, {
    method,
    headers: { authorization: `Bearer ${session.token}` },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(30_000),
  }).catch(() => {
    throw new Error("The gateway cannot be reached.");
  });
  const json = await response.json().catch(() => null);
  if (response.ok && json) return json;
  const message = json?.error?.message ?? `The gateway answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const get = (path) => call("GET", path);
