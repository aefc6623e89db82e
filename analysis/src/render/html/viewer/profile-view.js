// @ts-check
// The main view: the timeline, the flame graph and its controls, the functions and the hosts.

import { createButton, createElement, setChildren } from "./dom.js";
import { describeComparison } from "./filters.js";
import { FlameGraph } from "./flame-graph.js";
import { formatAmount, formatNumber, formatPercent, splitName } from "./format.js";
import { createFunctionTable } from "./function-table.js";
import { createSearchBox } from "./search-box.js";
import { createShareTable } from "./share-table.js";
import { createMetricTimeline } from "./timeline-view.js";
import { TYPE_FLAG } from "./tree.js";

/** @import { GraphMode } from "./graph.js" */
/** @import { Component, Model } from "./model.js" */

/** @type {[GraphMode, string, string][]} */
const MODE_BUTTONS = [
  ["top-down", "Flame graph", "From entry points down to their callees"],
  ["inverted", "Inverted", "From the innermost functions up to their callers"],
  ["callers", "Callers", "The callers of the selected function"],
  ["callees", "Callees", "The callees of the selected function"],
];

/** @param {Model} model @param {GraphMode} mode */
export function selectMode(model, mode) {
  const root = mode === "callers" || mode === "callees" ? model.state.function : "";
  model.update({ view: "", mode: mode === "top-down" ? "" : mode, root, zoom: "", match: "" });
}

/**
 * A zoomed graph stays zoomed to the selected function.
 * @param {Model} model
 */
export function toggleApplicationCode(model) {
  model.state = { ...model.state, code: model.state.code === "all" ? "" : "all" };
  model.update({ zoom: model.state.zoom && model.findFunctionPath(), match: "" });
}

/** @param {Model} model */
export function toggleMaximized(model) {
  model.update({ layout: model.state.layout === "graph" ? "" : "graph" }, true);
}

/** @param {Model} model @returns {Component} */
export function createCodeToggle(model) {
  const checkbox = createElement("input", { type: "checkbox", onchange: () => toggleApplicationCode(model) });
  const element = createElement("label", { class: "toggle" }, checkbox, "Application code");
  const render = () => {
    checkbox.checked = model.isApplicationOnly();
    checkbox.disabled = !model.hasApplicationCode();
    element.title = checkbox.disabled ? "No frame is application code. See --app-code." : "Fold library and runtime frames into the application frame that calls them";
  };
  return { element, render };
}

/** @param {Model} model @returns {Component} */
export function createProfileView(model) {
  const modeButtons = MODE_BUTTONS.map(([mode, label, title]) => createButton(label, () => selectMode(model, mode), { title }));
  const [timeline, codeToggle, searchBox] = [createMetricTimeline(model), createCodeToggle(model), createSearchBox(model)];
  const [flameGraph, functionTable, shareTable] = [new FlameGraph(model), createFunctionTable(model), createShareTable(model)];
  const maximizeButton = createButton("↕", () => toggleMaximized(model), { class: "maximize", "aria-label": "Maximize the graph", title: "Maximize the graph" });
  const statusLine = createElement("div", { class: "status-line" });
  const element = createElement(
    "div",
    { class: "profile" },
    timeline.element,
    createElement("div", { class: "toolbar" }, createElement("div", { class: "button-group", role: "group", "aria-label": "Graph" }, modeButtons), codeToggle.element, searchBox.element, maximizeButton),
    statusLine,
    flameGraph.element,
    createElement("div", { class: "panels" }, functionTable.element, shareTable.element),
  );
  const render = () => {
    for (const [index, [mode]] of MODE_BUTTONS.entries()) modeButtons[index].ariaPressed = String(mode === model.getMode());
    maximizeButton.ariaPressed = String(element.classList.toggle("maximized", model.state.layout === "graph"));
    setChildren(statusLine, renderBreadcrumbs(model), renderLegend(model), renderPrecisionNote(model));
    for (const component of [codeToggle, searchBox, functionTable, shareTable, timeline, flameGraph]) component.render();
  };
  return { element, render };
}

/** @param {Model} model */
function renderBreadcrumbs(model) {
  const [graph, metric] = [model.getGraph(), model.getMetric()];
  const zoomNode = graph.findNode(model.state.zoom);
  const total = graph.weights.total[0];
  if (total === 0) return createElement("p", { role: "status", "aria-label": "Selection" }, `No ${metric.name} matches the filters.`);
  /** @param {number} frame */
  const getShortName = (frame) => splitName(model.data.frames[frame].name)[1];
  const rootLabel = graph.root.frame > 0 ? `${graph.mode === "callers" ? "Callers" : "Callees"} of ${getShortName(graph.root.frame)}` : "";
  const share = zoomNode.weight < total ? `, ${formatPercent(zoomNode.weight / total)} of the selection` : total < metric.total ? `, ${formatPercent(total / metric.total)} of the report` : "";
  const names = [rootLabel, zoomNode.parent && getShortName(zoomNode.frame)].filter(Boolean).join(" › ");
  return createElement(
    "p",
    {},
    createElement("span", { role: "status", "aria-label": "Selection" }, names && createElement("b", {}, `${names}: `), formatAmount(zoomNode.weight, metric.unit), share),
    zoomNode.parent && createButton("Reset zoom", () => model.update({ zoom: "", match: "" }), { class: "link", title: "Escape" }),
  );
}

/** @param {Model} model */
function renderLegend(model) {
  const comparison = model.getComparison();
  /** @param {string} color @param {string} label */
  const createEntry = (color, label) => createElement("span", { class: `swatch ${color}` }, label);
  const { tree } = model.data;
  const hasTypes = tree.flags[model.getMetric().nodes[0]] & TYPE_FLAG;
  const entries = ["application", "library", "runtime", "kernel", ...(hasTypes ? ["type"] : [])].map((category) => createEntry(category, category));
  if (comparison === "none") return createElement("p", { class: "legend" }, entries);
  const name = describeComparison(comparison);
  if (!model.getBaselineWeights()) return createElement("p", { class: "warning-text" }, `There is no ${model.getMetric().name} in ${name} to compare with.`);
  return createElement("p", { class: "legend" }, createEntry("grew", `larger share than in ${name}`), createEntry("shrank", "smaller share"));
}

/**
 * States what the figures omit or estimate.
 * @param {Model} model
 */
export function renderPrecisionNote(model) {
  const { data, state } = model;
  const { name, total, prunedWeight, untimedWeight } = model.getMetric();
  const keptRowCount = data.metrics.reduce((count, metric) => count + metric.nodes.length, 0);
  const recordedRowCount = keptRowCount + data.mergedRowCount;
  const sentences = [
    prunedWeight > 0 && `To fit the page, the ${formatNumber(data.prunedNodeCount)} lightest frames are pruned: ${formatPercent(prunedWeight / total)} of ${name} ends in [pruned].`,
    data.mergedRowCount > 0 && `To fit the page, ${formatNumber(recordedRowCount)} rows are sampled down to ${formatPercent(keptRowCount / recordedRowCount)}. Each stack's total is exact; its split by host, thread and time is an estimate.`,
    model.getComparison() === "baseline" && model.getWeights().total[0] < total && "The filters do not apply to the baseline.",
    state.range && untimedWeight === total && `The time range does not apply: ${name} has no timestamps.`,
    state.range && untimedWeight > 0 && untimedWeight < total && `The time range excludes the ${formatPercent(untimedWeight / total)} of ${name} that has no timestamps.`,
  ].filter(Boolean);
  return sentences.length > 0 && createElement("p", { class: "warning-text", role: "note" }, sentences.join(" "));
}
