// The pieces that pages are made of.

import { fileAddress, may } from "./api.js";
import { fill, go, h, url, valuesOf } from "./dom.js";
import { sentence, size } from "./words.js";

const TONES = {
  good: ["online", "on", "restored", "succeeded", "resolved", "filed", "started", "ok"],
  live: ["running", "recording"],
  warn: ["off", "partial", "paused", "draining", "held", "truncated", "warning"],
  bad: ["failed", "unknown", "overdue", "conflict", "firing", "refused", "problem"],
};

/** A state as a word and a colour, and never as the colour alone. */
export function badge(state, text = state) {
  const tone = Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "plain";
  return h(`span.badge.${tone}`, text);
}

export const quiet = (...children) => h("span.quiet", ...children);
export const link = (href, ...children) => h("a", { href }, ...children);
export const hostLink = (name) => h("a.name", { href: `/hosts/${encodeURIComponent(name)}` }, name);
export const jobLink = (id) => h("a.mono", { href: `/jobs/${id}` }, id);
export const button = (text, onclick, kind = "plain") => h(`button.button.${kind}`, { type: "button", onclick }, text);
export const notice = (tone, ...children) => h(`div.notice.${tone}`, { role: tone === "bad" && "alert" }, h("div", ...children));

/** An address that came from outside. Only the web's own schemes become a link. */
export function outsideLink(href, text) {
  return /^https?:\/\//i.test(href ?? "") ? h("a", { href, target: "_blank", rel: "noreferrer" }, text, " ↗") : text;
}

export function captureLink(query, text = "Capture", kind = "small") {
  return may("operator") && h(`a.button.${kind}`, { href: url("/capture", query) }, text);
}

export function fileLink(job, host, { name, truncated }) {
  const shown = may("operator") ? h("a.mono", { href: fileAddress(job, host, name), download: true }, name) : h("span.mono", name);
  return [shown, truncated && [" ", badge("truncated")]];
}

export const FILE_COLUMNS = [
  ["Host", (file) => hostLink(file.host)],
  ["File", (file) => fileLink(file.job, file.host, file)],
  ["Size", (file) => size(file.size), "figure"],
];

export function labelChips(labels, addressOf) {
  const chip = ([key, value]) => h(addressOf ? "a.chip" : "span.chip", { href: addressOf?.(`${key}=${value}`) }, quiet(`${key}=`), value);
  return h("span.chips", Object.entries(labels).map(chip));
}

export function heading(title, detail, ...actions) {
  return h("div.heading", h("div", h("h1", title), detail && h("p", detail)), h("div.actions", actions));
}

export const card = (title, ...children) => h("section.card", title && h("h2", title), children);
export const empty = (title, ...hint) => h("div.empty", h("strong", title), h("p", hint));

export function facts(rows) {
  return h("dl.facts", rows.filter(([, value]) => value).map(([name, value]) => [h("dt", name), h("dd", value)]));
}

/** Each column is `[title, cell of a row, class]`. On a phone, a row becomes a block. */
export function table(columns, rows) {
  const head = columns.map(([title, , kind]) => h("th", { scope: "col", class: kind }, title));
  const cells = (row) => columns.map(([title, cell, kind]) => h("td", { class: kind, "data-title": title }, cell(row)));
  return h("table", h("thead", h("tr", head)), h("tbody", rows.map((row) => h("tr", cells(row)))));
}

/** Links to the first page and the next. `next` is the cursor of the next one, if there may be one. */
export function pager(query, cursor, next) {
  const to = (value, text) => h("a.button.small", { href: url(location.pathname, { ...query, [cursor]: value }) }, text);
  if (!query[cursor] && !next) return null;
  return h("nav.pager", { "aria-label": "Pages" }, Boolean(query[cursor]) && to(null, "First page"), Boolean(next) && to(next, "Next page"));
}

export const input = (name, value, more) => h("input", { name, value, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...more });

export function select(name, chosen, options, more) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("select", { name, ...more }, options.map(option));
}

export const field = (label, control, hint) => h("label.field", h("span", label), control, hint && h("small", hint));
export const searchBox = (name, value, label) => input(name, value, { type: "search", placeholder: label, "aria-label": label });

/** A form whose values become the page's query, so that every view has an address. */
export function filters(...controls) {
  const onsubmit = (event) => {
    event.preventDefault();
    go(url(location.pathname, valuesOf(event.target)));
  };
  const onchange = (event) => event.target.matches("select") && event.currentTarget.requestSubmit();
  return h("form.filters", { role: "search", onsubmit, onchange }, controls, h("button.button", "Apply"));
}

export function toast(message, tone = "plain") {
  const shown = h(`div.toast.${tone}`, sentence(message));
  document.getElementById("toasts").append(shown);
  setTimeout(() => shown.remove(), tone === "bad" ? 10_000 : 4000);
}

/** A form that runs `send` with its values, one time at once, and shows a refusal above its buttons. */
export function sendingForm(kind, children, buttons, send) {
  const refusal = h("div.refusal");
  const onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    fill(refusal);
    try {
      await send(valuesOf(form), form);
    } catch (error) {
      fill(refusal, notice("bad", sentence(error.message)));
      refusal.scrollIntoView({ block: "nearest" });
    }
    form.ariaBusy = null;
  };
  const form = h(`form.${kind}`, { onsubmit }, children, refusal, h("div.actions", buttons));
  return form;
}

/** Asks in a dialog, which stays open until `send` has succeeded. `send` gets an idempotency key too, and `onSuccess` its result. */
export function ask({ title, body, confirm, kind = "primary", send, onSuccess = (_result) => {} }) {
  const keys = new Map();
  const buttons = [button("Cancel", () => dialog.close()), h(`button.button.${kind}`, confirm)];
  const form = sendingForm("stack", [h("h2", title), body], buttons, async (values) => {
    const same = JSON.stringify(values);
    if (!keys.has(same)) keys.set(same, crypto.randomUUID());
    const result = await send(values, keys.get(same));
    dialog.close();
    onSuccess(result);
  });
  const dialog = openDialog(title, form);
}

/** Shows a dialog without a form. The returned signal aborts when it closes. */
export function showDialog(title, body) {
  const lifetime = new AbortController();
  const dialog = openDialog(title, h("div.stack", h("h2", title), body, h("div.actions.end", button("Close", () => dialog.close()))));
  dialog.addEventListener("close", () => lifetime.abort());
  return lifetime.signal;
}

function openDialog(title, content) {
  const dialog = h("dialog", { "aria-label": title }, content);
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
