// @ts-check
// The keyboard shortcuts, and the popover that lists them.

import { createElement } from "./dom.js";
import { selectFinding } from "./findings.js";
import { selectMode, toggleApplicationCode, toggleMaximized } from "./profile-view.js";
import { stepToMatch } from "./search-box.js";

/** @import { Model } from "./model.js" */
/** @import { View } from "./views.js" */

const SHORTCUT_HELP = [
  ["1 to 8", "Open a view"],
  ["j, k", "Next or previous finding"],
  ["f, i", "Flame graph, inverted"],
  ["r, e", "Callers, callees"],
  ["a", "Fold or unfold library code"],
  ["/", "Search"],
  ["n, Shift+n", "Next or previous match"],
  ["Arrows, Enter", "In a graph: move, zoom in"],
  ["Escape", "Reset the zoom, then the selection"],
  ["Shift+drag", "Select a range to compare with"],
  ["Ctrl+click", "Add a host to the filter"],
  ["m", "Maximize the graph"],
  ["s", "Show or hide the findings"],
  ["?", "This list"],
];

/** @param {Model} model */
export function toggleSidebar(model) {
  model.update({ sidebar: model.state.sidebar === "hidden" ? "" : "hidden" }, true);
}

/**
 * Listens for the shortcuts, and returns their popover.
 * @param {Model} model @param {View[]} views
 */
export function installShortcuts(model, views) {
  const entries = SHORTCUT_HELP.flatMap(([keys, action]) => [createElement("dt", {}, keys), createElement("dd", {}, action)]);
  const popover = createElement("div", { id: "shortcuts", popover: "auto" }, createElement("h2", {}, "Keyboard shortcuts"), createElement("dl", {}, entries));
  /** @param {number} step */
  const stepToFinding = (step) => {
    selectFinding(model, model.state.finding ? Number(model.state.finding) + step : 0);
    document.querySelector(".finding[aria-current]")?.scrollIntoView({ block: "nearest" });
  };
  /** @type {Record<string, () => unknown>} */
  const actions = {
    j: () => stepToFinding(1),
    k: () => stepToFinding(-1),
    a: () => toggleApplicationCode(model),
    m: () => toggleMaximized(model),
    s: () => toggleSidebar(model),
    "/": () => /** @type {HTMLElement | null} */ (document.querySelector(".search input"))?.focus(),
    "?": () => popover.togglePopover(),
    Escape: () => model.update(model.state.zoom ? { zoom: "", match: "" } : { function: "", finding: "" }),
    ...Object.fromEntries(views.map(({ id }, index) => [index + 1, () => model.update({ view: id })])),
    ...(model.data.metrics.length > 0 && {
      f: () => selectMode(model, "top-down"),
      i: () => selectMode(model, "inverted"),
      r: () => selectMode(model, "callers"),
      e: () => selectMode(model, "callees"),
      n: () => stepToMatch(model, 1),
      N: () => stepToMatch(model, -1),
    }),
  };
  document.addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (target instanceof HTMLElement && target.matches("input[type=search], select")) {
      if (key === "Escape") target.blur();
      return;
    }
    const closesPopover = key === "Escape" && popover.matches(":popover-open");
    if (closesPopover || event.altKey || event.ctrlKey || event.metaKey || !Object.hasOwn(actions, key)) return;
    event.preventDefault();
    actions[key]();
  });
  return popover;
}
