// The grants in force, and ending one.

import { call, get, needs, until } from "./api.js";
import { $, duration, h, once, sandboxLink, syncList, text, toast } from "./dom.js";

export async function refresh() {
  const { items } = await get("grants?limit=1000");
  $("grants-card").hidden = !items.length;
  syncList($("grants"), items, ({ id }) => id, row, (element, grant) => {
    element.querySelector("time").textContent = `${duration(until(grant.granted_until))} left`;
  });
}

function row(grant) {
  const button = h("button.danger", "End", needs("approve", grant.role), { onclick: once(() => end(grant)) });
  return h(
    "tr",
    h("td", sandboxLink(grant.sandbox_id, grant.sandbox)),
    h("td", text(grant.rule ?? grant.url)),
    h("td.quiet", text(grant.operator && `by ${grant.operator}`)),
    h("td.quiet", h("time")),
    h("td.number", button),
  );
}

async function end({ id }) {
  try {
    await call("DELETE", `grants/${id}`);
    toast("The grant has ended.");
    $("approvals-title").focus({ preventScroll: true });
    await refresh();
  } catch (error) {
    toast(text(error.message));
  }
}
