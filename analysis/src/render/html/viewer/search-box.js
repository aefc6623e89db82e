// @ts-check
// The search field, with the matches' share and the buttons that step through them.

import { createButton, createElement, setChildren } from "./dom.js";
import { formatPercent } from "./format.js";
import { MAX_MATCH_COUNT } from "./search.js";

/** @import { Component, Model } from "./model.js" */

/**
 * Zooms to the next match, or for a `step` of -1 to the previous one.
 * @param {Model} model @param {1 | -1} step
 */
export function stepToMatch(model, step) {
  const matches = model.getMatches();
  if (matches.length === 0) return;
  const currentIndex = Number(model.state.match) > 0 ? Number.parseInt(model.state.match, 10) - 1 : Math.min(-step, 0);
  const index = (currentIndex + step + matches.length) % matches.length;
  model.update({ match: String(index + 1), zoom: matches[index].formatPath(), function: model.data.frames[matches[index].frame].name }, true);
}

/** @param {Model} model @returns {Component} */
export function createSearchBox(model) {
  const input = createElement("input", {
    type: "search",
    placeholder: "Search (regex)",
    "aria-label": "Search functions",
    spellcheck: "false",
    oninput: () => model.update({ search: input.value, match: "" }, true),
    onkeydown: (/** @type {KeyboardEvent} */ event) => event.key === "Enter" && stepToMatch(model, event.shiftKey ? -1 : 1),
  });
  const buttons = [
    createButton("↑", () => stepToMatch(model, -1), { "aria-label": "Previous match", title: "Previous match (Shift+Enter)" }),
    createButton("↓", () => stepToMatch(model, 1), { "aria-label": "Next match", title: "Next match (Enter)" }),
  ];
  const status = createElement("span", { class: "hint", role: "status", "aria-label": "Matches" });
  const render = () => {
    const { search, match } = model.state;
    if (input.value !== search) input.value = search;
    const total = model.getWeights().total[0] || 1;
    const weight = model.getMatchWeight(false);
    const foldedWeight = model.isApplicationOnly() ? weight - model.getMatchWeight(true) : 0;
    const count = match ? model.getMatches().length : 0;
    const position = count > 0 ? `${match} of ${count}${count === MAX_MATCH_COUNT ? "+" : ""} · ` : "";
    for (const button of buttons) button.disabled = weight === 0;
    setChildren(
      status,
      search && (weight > 0 ? `${position}${formatPercent(weight / total)} matched` : "No match"),
      foldedWeight > 0 && createButton(`${formatPercent(foldedWeight / total)} is folded`, () => model.update({ code: "all", zoom: "", match: "" }), { class: "link", title: "Show library and runtime frames" }),
    );
  };
  return { element: createElement("div", { class: "search" }, status, createElement("div", { class: "button-group" }, input, buttons)), render };
}
