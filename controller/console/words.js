// Figures, times and sentences as people read them.

import { now } from "./api.js";
import { h } from "./dom.js";

export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** "a, b, c and 7 more". */
export function someOf(items, most = 8) {
  const all = [...new Set(items)];
  return all.slice(0, most).join(", ") + (all.length > most ? ` and ${number(all.length - most)} more` : "");
}

const UNITS = { d: 86_400_000, h: 3_600_000, m: 60_000, s: 1000, ms: 1 };

/** Of a duration as the API writes it, such as `1m30s`. */
export function millis(text) {
  return [...text.matchAll(/(\d+)(ms|[dhms])/g)].reduce((sum, [, amount, unit]) => sum + amount * UNITS[unit], 0);
}

/** In its largest `parts` units. */
export function span(ms, parts = 2) {
  const units = Object.entries(UNITS).slice(0, -1);
  const first = units.findIndex(([, length]) => ms >= length);
  if (first < 0) return "0s";
  const amounts = units.map(([unit, length], index) => [Math.floor((ms % (units[index - 1]?.[1] ?? Infinity)) / length), unit]);
  return amounts.slice(first, first + parts).filter(([amount]) => amount).map((pair) => pair.join("")).join(" ");
}

const TICKING = {
  ago: (ms) => (ms > -5000 ? "just now" : `${span(-ms, 1)} ago`),
  due: (ms) => (ms >= 0 ? `in ${span(ms)}` : `${span(-ms)} ago`),
  left: (ms) => `${span(ms + 999)} left`,
};

export const dateOf = (at) => new Date(at).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });
export const clock = (at) => h("time", { datetime: at, title: dateOf(at) }, new Date(at).toLocaleTimeString("en-GB"));

/** A time relative to now, which keeps itself up to date. */
export function when(at, style = "ago") {
  return h("time", { datetime: at, title: dateOf(at), "data-ticks": style }, TICKING[style](Date.parse(at) - now()));
}

setInterval(() => {
  for (const time of document.querySelectorAll("time[data-ticks]")) {
    const text = TICKING[time.dataset.ticks](Date.parse(time.dateTime) - now());
    if (time.textContent !== text) time.textContent = text;
  }
  for (const bar of document.querySelectorAll("progress[data-until]")) {
    bar.value = bar.max - (Date.parse(bar.dataset.until) - now());
  }
}, 500);

/** One of the API's messages, with its `quoted parts` as code. */
export const sentence = (text) => formatCodeSpans(capital(text));

/** Like `sentence`, for text that may start with a host's name, whose case must not change. */
export function formatCodeSpans(text) {
  return text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}
