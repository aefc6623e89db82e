// @ts-check
// Starts the viewer: decodes the payload, builds the page's frame, and renders it after each change.

import { DARK_THEME_QUERY, hideTooltip } from "./canvas.js";
import { createButton, createElement, createEmptyMessage, preserveFocus, setChildren } from "./dom.js";
import { createFilterBar } from "./filter-bar.js";
import { addWordBreaksToFindings, connectFindings, selectFinding } from "./findings.js";
import { memoize } from "./memoize.js";
import { Model } from "./model.js";
import { decodePayload } from "./payload.js";
import { installShortcuts, toggleSidebar } from "./shortcuts.js";
import { parseState, publishState } from "./state.js";
import { listViews } from "./views.js";

/** @import { Component } from "./model.js" */
/** @import { ReportData } from "./payload.js" */

const applyAppearance = memoize((/** @type {string} */ theme, /** @type {string} */ sidebar) => Object.assign(document.documentElement.dataset, { theme, sidebar }));

/** @param {ReportData} data @param {HTMLElement} main */
function startViewer(data, main) {
  const model = new Model(data, (replacesHistoryEntry) => {
    preserveFocus(render);
    publishState(model.state, replacesHistoryEntry);
  });
  const views = listViews(data);
  const getView = () => views.find((view) => view.id === model.state.view) ?? views[0];
  const isDark = () => (model.state.theme ? model.state.theme === "dark" : DARK_THEME_QUERY.matches);

  const tabs = views.map(({ id, label }, index) => createButton(label, () => model.update({ view: id }), { title: `Shortcut: ${index + 1}` }));
  const sidebarButton = createButton("Findings", () => toggleSidebar(model), { class: "sidebar-toggle", title: "Show or hide the findings" });
  const themeButton = createButton("◐", () => model.update({ theme: isDark() ? "light" : "dark" }, true), { "aria-label": "Switch theme", title: "Switch theme" });
  const helpButton = createElement("button", { type: "button", popovertarget: "shortcuts", "aria-label": "Keyboard shortcuts", title: "Keyboard shortcuts" }, "?");
  document.querySelector("header")?.append(createElement("div", { class: "actions" }, sidebarButton, themeButton, helpButton), installShortcuts(model, views));
  const filterBar = createFilterBar(model, () => getView().filters);
  const container = createElement("div", { class: "view" });
  setChildren(main, createElement("nav", { "aria-label": "Views" }, tabs), filterBar.element, container);
  const markSelectedFinding = connectFindings(model);

  /** @type {Record<string, Component>} */
  const components = {};
  const render = () => {
    const view = getView();
    applyAppearance(model.state.theme, model.state.sidebar);
    sidebarButton.ariaPressed = String(model.state.sidebar !== "hidden");
    for (const [index, tab] of tabs.entries()) tab.ariaCurrent = views[index] === view ? "page" : null;
    markSelectedFinding();
    filterBar.render();
    components[view.id] ??= view.create(model);
    if (container.firstChild !== components[view.id].element) {
      hideTooltip();
      setChildren(container, components[view.id].element);
    }
    components[view.id].render();
  };

  const loadState = () => {
    model.state = parseState(location.hash.slice(1));
    // A finding's own link has no other state.
    if (/^#finding=\d+$/.test(location.hash)) selectFinding(model, Number(model.state.finding), true);
    render();
  };
  addEventListener("hashchange", () => {
    loadState();
    publishState(model.state, true);
  });
  DARK_THEME_QUERY.addEventListener("change", render);
  loadState();
}

const mainElement = /** @type {HTMLElement} */ (document.querySelector("main"));
document.documentElement.classList.toggle("framed", window.parent !== window);
addWordBreaksToFindings();
try {
  const payloadElement = document.getElementById("payload");
  startViewer(await decodePayload(payloadElement?.textContent ?? ""), mainElement);
} catch (error) {
  setChildren(mainElement, createEmptyMessage(`Cannot open the report's data: ${error}. Check that the file is complete, and use a current browser.`));
  throw error;
} finally {
  mainElement.ariaBusy = "false";
}
