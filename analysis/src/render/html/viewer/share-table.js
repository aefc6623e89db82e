// @ts-check
// Shows the selected function's share on each host, or without one, each host's share of the total.
// A report of one host lists its processes instead, and a report of one process its threads.

import { addWordBreaks, createBar, createElement, setChildren } from "./dom.js";
import { buildBucketMask, toggleHost } from "./filters.js";
import { capitalize, formatPercent, formatWeight } from "./format.js";
import { memoize } from "./memoize.js";
import { FOLDED_ROOT_FRAME } from "./payload.js";
import { countVisibleRows, renderTable } from "./table.js";
import { computeMedian, sumByThread } from "./weights.js";

/** @import { Component, Model } from "./model.js" */
/** @import { State } from "./state.js" */

/**
 * @typedef {object} ShareGroup
 * @property {string} label
 * @property {number} total
 * @property {number} weight The selected function's part of `total`.
 * @property {boolean} isSelected
 * @property {(event: MouseEvent) => Partial<State>} toggleFilter
 */

/** @param {Model} model @returns {Component} */
export function createShareTable(model) {
  const { hosts, threads, frames } = model.data;
  const hasOneProcess = threads.every((thread) => thread.process === threads[0].process);
  const noun = hosts.length > 1 || (hasOneProcess && !threads.some((thread) => thread.id)) ? "host" : hasOneProcess ? "thread" : "process";
  const title = `Share ${noun === "host" ? "on" : "in"} each ${noun}`;
  const element = createElement("section", { class: "shares", "aria-label": title });
  const renderTableIfChanged = memoize((/** @type {unknown[]} */ ..._inputs) => {
    const { name: metricName, unit } = model.getMetric();
    const frameIndex = model.findFrame(model.state.function);
    const frame = frames[frameIndex];
    const groups = (noun === "host" ? listHostGroups(model) : listThreadGroups(model, noun)).filter((group) => group.total > 0);
    const total = groups.reduce((sum, group) => sum + group.total, 0);
    const rows = groups.map((group) => ({ ...group, share: group.weight / (frame ? group.total : total) }));
    const maxShare = rows.reduce((max, row) => Math.max(max, row.share), 0);
    const median = rows.length > 2 && noun === "host" ? ` The median is ${formatPercent(computeMedian(rows.map((row) => row.share)))}.` : "";
    const origin = frameIndex > FOLDED_ROOT_FRAME ? `${[capitalize(frame.category), frame.module.split(/[\\/]/).at(-1)].filter(Boolean).join(", ")}. ` : "";
    const table = renderTable(model, {
      title,
      columns: [
        { title: capitalize(noun), isText: true, getValue: (row) => row.label },
        { title: "Share", getValue: (row) => row.share, format: (share) => createBar(formatPercent(share), share / maxShare) },
        { title: unit === "samples" ? "Samples" : "Amount", getValue: (row) => row.weight, format: (weight) => formatWeight(weight, unit) },
      ],
      rows,
      sortedBy: "Share",
      pageSize: 10,
      isSelected: (row) => row.isSelected,
      onSelect: (row, event) => model.update(row.toggleFilter(event)),
    });
    const hint = frame ? `${origin}Its share of each ${noun}'s ${metricName}.${median}` : `Select a frame to see its share of each ${noun}.`;
    setChildren(element, createElement("h2", {}, frame ? addWordBreaks(frame.name) : `${capitalize(metricName)} by ${noun}`), createElement("p", { class: "hint" }, hint), table);
  });
  const render = () => renderTableIfChanged(model.getWeights(), model.state.function, model.state.sort, countVisibleRows(title));
  return { element, render };
}

/** @param {Model} model @returns {ShareGroup[]} */
function listHostGroups(model) {
  const { all, selected = all } = model.getHostWeights();
  const bucketMask = buildBucketMask(model.data.time, model.getScope().range);
  /** @param {Float64Array} weights */
  const sumRange = (weights) => weights.reduce((sum, weight, bucket) => sum + weight * bucketMask[bucket], 0);
  return model.data.hosts.map((host, index) => ({
    label: host,
    total: sumRange(all[index]),
    weight: sumRange(selected[index]),
    isSelected: model.state.host.includes(host),
    toggleFilter: (event) => toggleHost(model.state, host, event),
  }));
}

/** @param {Model} model @param {"process" | "thread"} noun */
function listThreadGroups(model, noun) {
  const { data, state } = model;
  const bucketMask = buildBucketMask(data.time, model.getScope().range);
  const [totals, weights] = [undefined, model.getStackMask()].map((stackMask) => sumByThread(data, model.getMetric(), bucketMask, stackMask));
  const [nameKey, idKey] = /** @type {const} */ ({ process: ["process", "pid"], thread: ["thread", "tid"] })[noun];
  /** @type {Map<string, ShareGroup>} */
  const groups = new Map();
  for (const [index, thread] of data.threads.entries()) {
    const [name, id] = noun === "thread" ? [thread.name, thread.id] : [thread.process.name, thread.process.pid];
    const label = `${name} ${id}`.trim() || "unknown";
    const isSelected = Boolean(state[nameKey] || state[idKey]) && [name, ""].includes(state[nameKey]) && [id, ""].includes(state[idKey]);
    const toggleFilter = () => ({ thread: "", tid: "", [nameKey]: isSelected ? "" : name, [idKey]: isSelected ? "" : id });
    const group = groups.get(label) ?? { label, total: 0, weight: 0, isSelected, toggleFilter };
    group.total += totals[index];
    group.weight += weights[index];
    groups.set(label, group);
  }
  return [...groups.values()];
}
