// @ts-check
// Builds elements. A string only ever becomes a text node or an attribute's value, never markup.

import { splitName } from "./format.js";

/** @import { Frame } from "./payload.js" */

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => void)>} Attributes */

/**
 * A function in `attributes` is an event listener. A boolean is a boolean attribute, except in ARIA.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Attributes} attributes @param {(Child | Child[])[]} children
 */
export function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (typeof value === "boolean" && !name.startsWith("aria-")) element.toggleAttribute(name, value);
    else if (value !== undefined) element.setAttribute(name, String(value));
  }
  setChildren(element, ...children);
  return element;
}

/** @param {Element} element @param {(Child | Child[])[]} children */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat().filter((child) => typeof child === "string" || child instanceof Node));
}

/** @param {Child | Child[]} label @param {(event: MouseEvent) => void} onclick @param {Attributes} attributes */
export function createButton(label, onclick, attributes = {}) {
  return createElement("button", { type: "button", onclick, ...attributes }, label);
}

/** @param {string} title @param {(Child | Child[])[]} children */
export function createSection(title, ...children) {
  return createElement("section", { class: "card", "aria-label": title }, createElement("h2", {}, title), ...children);
}

/** @param {string} text */
export function createEmptyMessage(text) {
  return createElement("p", { class: "empty" }, text);
}

/**
 * Shows a function with its category's colour. The namespace is the first part to be truncated.
 * @param {Frame} frame
 */
export function createFrameLabel({ name, category }) {
  const [namespace, shortName] = splitName(name);
  return createElement("span", { class: `frame ${category}`, title: name }, createElement("span", { class: "namespace" }, namespace), createElement("span", {}, shortName));
}

/**
 * Returns the parts of `text`, with a line-break opportunity at each dot of a qualified name.
 * @param {string} text
 */
export function addWordBreaks(text) {
  return text.split(/(?<=[a-z]\.)(?=[a-z])/i).flatMap((part, index) => (index > 0 ? [createElement("wbr"), part] : [part]));
}

/**
 * Shows `text` in front of a bar that fills `share` of the width.
 * @param {string} text @param {number} share
 */
export function createBar(text, share) {
  const bar = createElement("span", { class: "bar" }, text);
  bar.style.setProperty("--share", `${Math.min(share || 0, 1) * 100}%`);
  return bar;
}

/**
 * @param {HTMLSelectElement} select
 * @param {string[][]} options Pairs of a value and a label.
 * @param {string} value Added to the options if it is not among them.
 */
export function setOptions(select, options, value, label = value) {
  const allOptions = options.some((option) => option[0] === value) ? options : [...options, [value, label]];
  // Creating an option is slow, so the existing ones are reused.
  select.length = allOptions.length;
  for (const [index, option] of [...select.options].entries()) {
    const [key, text] = allOptions[index];
    if (option.getAttribute("value") !== key) option.value = key;
    if (option.textContent !== text) option.textContent = text;
  }
  select.value = value;
}

/**
 * Runs `render`, and then focuses the element that replaced the focused one, by their `data-key`.
 * @param {() => void} render
 */
export function preserveFocus(render) {
  const focusedElement = document.activeElement;
  const key = focusedElement?.getAttribute("data-key");
  render();
  if (!key || focusedElement?.isConnected) return;
  const replacement = document.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (replacement instanceof HTMLElement) replacement.focus({ preventScroll: true });
}
