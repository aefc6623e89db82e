// @ts-check
// Lists the functions of the selection, with their self and total shares.

import { createBar, createElement, createEmptyMessage, createFrameLabel, setChildren } from "./dom.js";
import { formatPercent, formatPoints, formatWeight } from "./format.js";
import { memoize } from "./memoize.js";
import { FOLDED_ROOT_FRAME } from "./payload.js";
import { renderTable } from "./table.js";

/** @import { Component, Model } from "./model.js" */
/** @import { Frame } from "./payload.js" */
/** @import { Column } from "./table.js" */
/** @import { FunctionCosts } from "./weights.js" */

/** @param {Model} model @returns {Component} */
export function createFunctionTable(model) {
  const element = createElement("section", { class: "functions", "aria-label": "Functions" });
  const getRows = memoize(listFunctions);
  const render = () => {
    const { frames } = model.data;
    const { total } = model.getCosts();
    const rows = getRows(frames, model.getCosts(), model.getBaselineCosts(), model.getFrameMask(), model.isApplicationOnly());
    const table = renderTable(model, {
      title: "Functions",
      columns: listFunctionColumns(model),
      rows,
      sortedBy: model.getBaselineCosts() ? "Self change" : "Self",
      compareTies: (a, b) => total[b] - total[a],
      pageSize: 20,
      isSelected: (frame) => frames[frame].name === model.state.function,
      onSelect: (frame) => model.update({ function: frames[frame].name, root: frames[frame].name, zoom: "", match: "" }),
    });
    setChildren(element, table, rows.length === 0 && createEmptyMessage(model.isApplicationOnly() ? "No application function matches." : "No function matches."));
  };
  return { element, render };
}

/**
 * @param {Frame[]} frames @param {FunctionCosts} costs @param {FunctionCosts | null} baseline
 * @param {Uint8Array | null} frameMask @param {boolean} isApplicationOnly
 */
function listFunctions(frames, costs, baseline, frameMask, isApplicationOnly) {
  const rows = [];
  for (let frame = 1; frame < frames.length; frame++) {
    const { category } = frames[frame];
    const isListed = isApplicationOnly ? category === "application" : category !== "type" && frame !== FOLDED_ROOT_FRAME;
    if (isListed && (costs.total[frame] || baseline?.total[frame]) && (!frameMask || frameMask[frame])) rows.push(frame);
  }
  return rows;
}

/** @param {Model} model @returns {Column<number>[]} */
function listFunctionColumns(model) {
  const { frames } = model.data;
  const [costs, total] = [model.getCosts(), model.getWeights().total[0] || 1];
  const [baselineCosts, baselineTotal = 1] = [model.getBaselineCosts(), model.getBaselineWeights()?.total[0]];
  const { unit } = model.getMetric();

  /** @param {string} title @param {"self" | "total"} kind @returns {Column<number>[]} */
  const defineShareColumns = (title, kind) => {
    /** @type {Column<number>[]} */
    const columns = [{ title, getValue: (frame) => costs[kind][frame] / total, format: (share) => createBar(formatPercent(share), share) }];
    if (!baselineCosts) return columns;
    return columns.concat({
      title: `${title} change`,
      getValue: (frame) => costs[kind][frame] / total - baselineCosts[kind][frame] / baselineTotal,
      format: (change) => createElement("span", { class: change >= 0.005 ? "grew" : change <= -0.005 ? "shrank" : "hint" }, formatPoints(change)),
    });
  };
  return [
    ...defineShareColumns("Self", "self"),
    ...defineShareColumns("Total", "total"),
    ...(baselineCosts ? [] : [{ title: unit === "samples" ? "Self samples" : "Self amount", getValue: (/** @type {number} */ frame) => costs.self[frame], format: (/** @type {number} */ weight) => formatWeight(weight, unit) }]),
    { title: "Function", isText: true, getValue: (frame) => frames[frame].name, format: (_, frame) => createFrameLabel(frames[frame]) },
  ];
}
