// @ts-check
// Shows what keeps the heap alive, its types, garbage collection, and allocation sites.

import { createBar, createButton, createElement, createSection } from "./dom.js";
import { formatBytes, formatMillis, formatNumber, formatPercent, formatSigned } from "./format.js";
import { defineNumberColumn, defineTextColumn, renderTableSection } from "./table.js";

/** @import { Child } from "./dom.js" */
/** @import { Model } from "./model.js" */
/** @import { Row, TableData } from "./payload.js" */
/** @import { Column } from "./table.js" */

export const MEMORY_TABLES = ["retention", "heap", "gc", "allocation_sites", "retained_sites", "lifetimes"];
/** A long retention path shows only its last types at first. */
const VISIBLE_STEP_COUNT = 4;

/** @param {Model} model @returns {Child[]} */
export function renderMemorySections(model) {
  const { tables } = model.data;
  const typeColumn = defineTextColumn("Type", "type");
  const dominators = tables.heap_graphs.rows.flatMap(({ host, dominators: nodes }) => nodes.map((/** @type {Row} */ node) => ({ ...node, host })));
  const hasGrowth = tables.heap.rows.some((row) => row.bytes_growth !== 0);
  return [
    renderRetentionPaths(model),
    renderTableSection(model, tables.heap, {
      title: "Heap by type",
      sortedBy: "Size",
      columns: [
        defineBarColumn("Size", tables.heap, "bytes", formatBytes),
        defineNumberColumn("Retained", "retained_bytes", formatBytes),
        defineNumberColumn("Objects", "objects"),
        ...(hasGrowth ? [defineGrowthColumn("Growth", "bytes_growth", formatBytes), defineGrowthColumn("New objects", "objects_growth", formatNumber)] : []),
        typeColumn,
      ],
    }),
    renderTableSection(model, { rows: dominators, omitted_count: 0 }, {
      title: "Single objects that retain the most",
      sortedBy: "Retained",
      pageSize: 8,
      columns: [defineNumberColumn("Retained", "retained_bytes", formatBytes), defineNumberColumn("Objects", "retained_objects"), typeColumn, defineTextColumn("Host", "host")],
    }),
    renderGarbageCollection(tables.gc.rows.at(0)),
    renderCallSites(model, "Allocations, estimated from samples", tables.allocation_sites, "allocations", formatBytes),
    renderCallSites(model, "Still alive at the end", tables.retained_sites, "retained", formatBytes),
    renderTableSection(model, tables.lifetimes, {
      title: "Lifetimes of sampled objects",
      columns: [defineNumberColumn("Died young", "died_young"), defineNumberColumn("Died later", "died_later"), defineNumberColumn("Alive", "alive"), defineNumberColumn("Mean lifetime", "mean_life_ms", formatMillis), typeColumn],
    }),
  ];
}

/**
 * Renders the call sites of `metric`. Selecting one opens its callers.
 * @param {Model} model @param {string} title @param {TableData} table @param {string} metric
 * @param {(amount: number) => string} formatValue
 */
export function renderCallSites(model, title, table, metric, formatValue) {
  const optionalColumns = [defineTextColumn("Type", "type"), defineTextColumn("Sample message", "message")];
  return renderTableSection(model, table, {
    title,
    sortedBy: "Amount",
    columns: [defineBarColumn("Amount", table, "amount", formatValue), defineTextColumn("Function", "function"), ...optionalColumns.filter((column) => table.rows.some(column.getValue))],
    onSelect: (row) => model.update({ view: "", metric, mode: "callers", root: row.function, function: row.function, zoom: "", match: "" }),
  });
}

/** @param {string} title @param {TableData} table @param {string} key @param {(value: number) => string} formatValue @returns {Column<Row>} */
export function defineBarColumn(title, { rows }, key, formatValue) {
  const maxValue = rows.reduce((max, row) => Math.max(max, row[key]), 0);
  return defineNumberColumn(title, key, (value) => createBar(formatValue(value), value / maxValue));
}

/** @param {string} title @param {string} key @param {(value: number) => string} formatValue */
function defineGrowthColumn(title, key, formatValue) {
  return defineNumberColumn(title, key, (growth) => createElement("span", { class: growth > 0 ? "grew" : "hint" }, formatSigned(growth, formatValue)));
}

/** @param {Model} model */
function renderRetentionPaths(model) {
  const { retention } = model.data.tables;
  const hasGrowth = retention.rows.some((row) => row.bytes_growth !== null);
  return renderTableSection(model, retention, {
    title: "Retention paths",
    sortedBy: hasGrowth ? "Growth" : "Retained",
    pageSize: 10,
    isSelected: (row) => row.root === model.state.row,
    columns: [
      defineBarColumn("Retained", retention, "retained_bytes", formatBytes),
      ...(hasGrowth ? [defineGrowthColumn("Growth", "bytes_growth", formatBytes)] : []),
      defineNumberColumn("Objects", "objects"),
      { ...defineTextColumn("Path from a GC root", "root"), format: (_, row) => renderPath(row) },
      ...(model.data.hosts.length > 1 ? [defineTextColumn("Host", "host")] : []),
    ],
  });
}

/** @param {Row} row */
function renderPath({ root, other_root, path, short_path }) {
  const steps = short_path.map((/** @type {string} */ name, /** @type {number} */ index) => createElement("li", { title: path[index] }, createElement("span", {}, name)));
  const hiddenSteps = steps.slice(0, -VISIBLE_STEP_COUNT);
  if (hiddenSteps.length > 1) {
    const expander = createElement("li", {}, createButton(`${hiddenSteps.length} more`, () => expander.replaceWith(...hiddenSteps), { class: "link" }));
    steps.splice(0, hiddenSteps.length, expander);
  }
  const rootStep = createElement("li", {}, createElement("span", {}, root));
  return createElement("div", {}, createElement("ol", { class: "path" }, rootStep, steps), other_root && createElement("p", { class: "hint" }, `Also reachable from ${other_root}`));
}

/** @param {Row | undefined} gc */
function renderGarbageCollection(gc) {
  if (!gc) return null;
  const figures = [
    ["Time paused", formatPercent(gc.paused_share)],
    ["Median pause", formatMillis(gc.median_pause_ms)],
    ["p99 pause", formatMillis(gc.p99_pause_ms)],
    [`Longest, on ${gc.longest_pause_host}`, formatMillis(gc.longest_pause_ms)],
    ["Generation 0, 1, 2", gc.collections.map(formatNumber).join(" · ")],
  ];
  const entries = figures.map(([label, value]) => createElement("div", {}, createElement("dt", {}, label), createElement("dd", {}, value)));
  return createSection("Garbage collection, on all hosts", createElement("dl", { class: "figures" }, entries));
}
