// @ts-check
// Displays text that contains a new secret.
//
// Invariant: a secret exists only in the elements of one dialog, and never in a URL or in storage.

import { h } from "./dom.js";
import { button, notice } from "./parts.js";
import { dateOf } from "./words.js";

/**
 * Renders `text` with a button that copies it.
 * @param {string} label
 * @param {string} text
 */
export function renderSecret(label, text) {
  const block = h("pre.secret", { tabindex: 0, role: "group", "aria-label": label }, text);
  const status = h("small", { role: "status" });
  const copyText = async () => {
    try {
      await navigator.clipboard.writeText(text);
      status.textContent = "Copied";
    } catch {
      getSelection()?.selectAllChildren(block);
      status.textContent = "The browser denied clipboard access. Copy the selection.";
    }
  };
  const copyButton = button("Copy", copyText, "small");
  copyButton.ariaLabel = `Copy: ${label}`;
  return h("div.field", h("div.subheading", h("h3", label), h("div.actions", status, copyButton)), block);
}

/** @param {string | null} expiresAt */
export function renderShownOnceNotice(expiresAt) {
  return notice("warn", h("strong", "The token is shown only once. "), expiresAt && `It expires on ${dateOf(expiresAt)}.`);
}
