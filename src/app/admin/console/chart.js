// Allowed and refused requests over time, as stacked columns, and their totals.

import { $, duration, h, number } from "./dom.js";

const COLUMNS = 60;

const sum = (counts) => counts.reduce((total, count) => total + count, 0);

/** Each column adds up `steps` of the summary's steps. */
export function draw(summary, steps) {
  const [allowed, refused] = [summary.allowed, summary.refused].map((all) => columns(all, steps));
  const top = roundUp(Math.max(4, ...allowed.map((count, at) => count + refused[at])));
  const width = steps * summary.step_seconds * 1000;
  const bar = (tone, count) => {
    const element = h(`i.${tone}`);
    element.style.height = count ? `max(2px, ${(count / top) * 100}%)` : "0";
    return element;
  };
  const column = (count, at) => {
    const title = `${number(count)} allowed, ${number(refused[at])} refused in ${duration(width)}`;
    return h("div.column", { title }, bar("deny", refused[at]), bar("allow", count));
  };
  const ago = (fifths) => (fifths ? `${(fifths * COLUMNS * width) / 5 / 60_000} min` : "now");
  $("chart").replaceChildren(
    h("div.y-axis", [top, top / 2, 0].map((count) => h("span", number(count)))),
    h("div.plot", allowed.map(column)),
    h("div.x-axis", [5, 4, 3, 2, 1, 0].map((fifths) => h("span", ago(fifths)))),
  );
  $("chart").ariaLabel = `${sum(allowed)} requests allowed and ${sum(refused)} refused`;
  $("allowed-count").textContent = number(sum(allowed));
  $("refused-count").textContent = number(sum(refused));

  // The last step is still open, so it would lower the rate.
  const closed = [summary.allowed, summary.refused].map((all) => all.slice(-7, -1));
  const seconds = closed[0].length * summary.step_seconds;
  $("rate").textContent = seconds ? number(sum(closed.flat()) / seconds) : "–";
}

function columns(counts, steps) {
  const recent = [...Array(COLUMNS * steps).fill(0), ...counts].slice(-COLUMNS * steps);
  return Array.from({ length: COLUMNS }, (_, at) => sum(recent.slice(at * steps, (at + 1) * steps)));
}

function roundUp(count) {
  const power = 10 ** Math.floor(Math.log10(count));
  return [1, 2, 4, 6, 8, 10].map((digit) => digit * power).find((round) => round >= count);
}
