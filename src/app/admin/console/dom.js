// DOM helpers. Every string becomes a text node, so nothing is ever read as markup.

export const $ = (id) => document.getElementById(id);

// Characters that draw nothing, pass for a space, or reorder what is around them.
const INVISIBLE = /((?![\n\t ])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}])/u;

/** `h("td.number.quiet", ...children)`. A plain object among the children sets properties. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of children.flat()) {
    if (child?.constructor === Object) Object.assign(element, child);
    else if (child != null && child !== false) element.append(child);
  }
  return element;
}

/** Renders untrusted text, with invisible and reordering characters shown as escapes. */
export function text(value) {
  const element = h("span.text");
  String(value ?? "").split(INVISIBLE).forEach((part, index) => {
    const code = () => part.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
    element.append(index % 2 ? h("span.escape", `U+${code()}`) : part);
  });
  return element;
}

export const pill = (tone, label) => h(`span.pill.${tone}`, label);

export function meter(tone, part) {
  const fill = h("i");
  fill.style.width = `${Math.min(1, part) * 100}%`;
  return h(`span.meter.${tone}`, fill);
}

/** A definition list of label and value pairs. Pairs without a value are skipped. */
export function definitionList(pairs) {
  const known = pairs.filter(([, value]) => value != null);
  return h("dl", known.flatMap(([label, value]) => [h("dt", text(label)), h("dd", value instanceof Node ? value : text(value))]));
}

/** Syncs `parent`'s children with `items` by key. Reused elements keep their focus and selection. */
export function syncList(parent, items, keyOf, make, update = () => {}) {
  const wanted = new Set(items.map(keyOf));
  const kept = new Map();
  for (const element of [...parent.children]) {
    if (wanted.has(element.dataset.key)) kept.set(element.dataset.key, element);
    else element.remove();
  }
  let next = parent.firstElementChild;
  for (const item of items) {
    const element = kept.get(keyOf(item)) ?? make(item);
    element.dataset.key = keyOf(item);
    update(element, item);
    if (element === next) next = next.nextElementSibling;
    else parent.insertBefore(element, next);
  }
}

/**
 * Shows a dialog, and resolves to whether `action` was chosen, which Enter in a field does too.
 * Without an action it can only be closed.
 */
export function showDialog(title, content, action, tone = "safe") {
  const dialog = $("dialog");
  const button = (kind, label, answer) => h(kind, label, { onclick: () => dialog.close(answer) });
  const cancel = button("button", action ? "Cancel" : "Close", "");
  const actions = h("div.actions", action && button(`button.primary.${tone}`, action, "yes"), cancel);
  dialog.replaceChildren(h("h2", { id: "dialog-title" }, title), ...content.filter(Boolean), actions);
  dialog.returnValue = "";
  dialog.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing || !event.target.matches("input, select")) return;
    event.preventDefault();
    dialog.close("yes");
  };
  dialog.showModal();
  (dialog.querySelector("input, select") ?? cancel).focus();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

/** A handler that ignores further events until `act` has finished, so that a double tap is one. */
export function once(act) {
  let isBusy = false;
  return async (...args) => {
    if (isBusy) return;
    isBusy = true;
    try {
      await act(...args);
    } finally {
      isBusy = false;
    }
  };
}

export const link = (view, query, ...content) => h("a.link", { href: `#${view}?${new URLSearchParams(query)}` }, content);

export const sandboxLink = (id, name) => link("sandbox", { id }, text(name ?? id));

/** A card with a table. `columns` maps each heading to a function that gives its cell. */
export function table(id, title, rows, columns) {
  const head = h("thead", h("tr", Object.keys(columns).map((name) => h("th", name))));
  const body = h("tbody", { id }, rows.map((row) => h("tr", Object.values(columns).map((cell) => h("td", cell(row))))));
  return h("div.card", h("div.heading", h("h2", title)), rows.length ? h("table.compact", head, body) : h("p.note", "None."));
}

/** Puts a count and buttons into `element`. They call `show`, which takes its page with `slice`. */
export function pager(element, size, show) {
  let first = 0;
  const move = (to) => () => {
    first = to();
    show();
  };
  const note = h("span.quiet");
  const previous = h("button", "Previous", { onclick: move(() => first - size) });
  const next = h("button", "Next", { onclick: move(() => first + size) });
  element.append(note, previous, next);
  return {
    restart: move(() => 0),
    slice(items, none) {
      first = Math.max(0, Math.min(first, size * (Math.ceil(items.length / size) - 1)));
      const page = items.slice(first, first + size);
      note.textContent = items.length ? `${first + 1} to ${first + page.length} of ${number(items.length)}` : none;
      previous.hidden = next.hidden = items.length <= size;
      previous.disabled = first === 0;
      next.disabled = first + size >= items.length;
      return page;
    },
  };
}

let toastTimer;
export function toast(...content) {
  $("toast").replaceChildren(...content);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => $("toast").replaceChildren(), 5000);
}

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 1 });

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, count)) / 10));
  return `${number(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** Every time is shown in the browser's zone, and with its date unless that is today. */
export function time(value) {
  const date = new Date(value);
  const isToday = date.toDateString() === new Date().toDateString();
  const title = date.toLocaleString("en-GB", { dateStyle: "full", timeStyle: "long" });
  return h("time", { title, dateTime: value }, isToday ? date.toLocaleTimeString("en-GB") : date.toLocaleString("sv"));
}

export function duration(milliseconds) {
  const seconds = Math.max(0, Math.round(milliseconds / 1000));
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}
