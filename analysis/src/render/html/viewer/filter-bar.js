// @ts-check
// The controls for the metric, hosts, process, thread, time range and comparison.

import { createButton, createElement, setChildren, setOptions } from "./dom.js";
import { buildBucketMask, describeComparison, describeRange, FULL_SCOPE, includesHost, includesProcess, resolveComparison } from "./filters.js";
import { capitalize, compareNames, formatCount } from "./format.js";
import { memoize } from "./memoize.js";
import { selectFirst } from "./sorting.js";
import { listHostsByName } from "./tracks.js";
import { sumByThread } from "./weights.js";

/** @import { Scope } from "./filters.js" */
/** @import { Component, Model } from "./model.js" */
/** @import { Metric, ReportData } from "./payload.js" */

/** @typedef {"metric" | "host" | "process" | "thread" | "range" | "against"} FilterName */

/** The process and thread menus list the heaviest names and ids. Other filters narrow the lists. */
const MAX_NAME_OPTION_COUNT = 100;
const MAX_ID_OPTION_COUNT = 30;

/** @param {Model} model @param {() => FilterName[]} listFilters @returns {Component} */
export function createFilterBar(model, listFilters) {
  const { data } = model;
  const metricSelect = createElement("select", { "aria-label": "Metric", onchange: () => model.update({ metric: metricSelect.value, zoom: "", match: "" }) });
  const hostPicker = createHostPicker(model);
  const processSelect = createIdentitySelect("Process", (process, pid) => model.update({ process, pid, thread: "", tid: "" }));
  const threadSelect = createIdentitySelect("Thread", (thread, tid) => model.update({ thread, tid }));
  const rangeButton = createButton("", () => model.update({ range: "" }), { class: "chip", title: "Clear the time range" });
  const comparisonSelect = createElement("select", { "aria-label": "Compare with", onchange: () => model.update({ against: comparisonSelect.value }) });
  const clearButton = createButton("Clear filters", () => model.update({ ...FULL_SCOPE, against: "", finding: "" }), { class: "link" });
  const getThreadWeights = memoize((/** @type {Metric | null} */ metric) => (metric ? sumByThread(data, metric, buildBucketMask(data.time, "")) : new Float64Array(0)));
  const getOptions = memoize((/** @type {Float64Array} */ threadWeights, /** @type {string} */ scope) => listIdentityOptions(data, threadWeights, JSON.parse(scope)));

  const render = () => {
    const { state } = model;
    const filters = listFilters();
    const hasMetrics = data.metrics.length > 0;
    if (hasMetrics) {
      setOptions(metricSelect, data.metrics.map(({ id, name }) => [id, capitalize(name)]), model.getMetric().id);
      setComparisonOptions(model, comparisonSelect);
    }
    const options = getOptions(getThreadWeights(hasMetrics ? model.getMetric() : null), JSON.stringify({ ...FULL_SCOPE, host: state.host, process: state.process, pid: state.pid }));
    setOptions(processSelect, options.processes, encodeIdentity(state.process, state.pid), `${state.process} ${state.pid}`);
    setOptions(threadSelect, options.threads, encodeIdentity(state.thread, state.tid), `${state.thread} ${state.tid}`);
    rangeButton.textContent = `${describeRange(state.range)} ✕`;
    hostPicker.render();

    /** @type {[FilterName, HTMLElement, boolean, boolean][]} */
    const controls = [
      ["metric", metricSelect, hasMetrics, false],
      ["host", hostPicker.element, data.hosts.length > 1, state.host.length > 0],
      ["process", processSelect, options.processes.length > 1, Boolean(state.process || state.pid)],
      ["thread", threadSelect, options.threads.length > 1, Boolean(state.thread || state.tid)],
      ["range", rangeButton, false, state.range !== ""],
      ["against", comparisonSelect, comparisonSelect.length > 1, hasMetrics && model.getComparison() !== "none"],
    ];
    for (const [name, control, hasChoices, isActive] of controls) {
      control.hidden = !filters.includes(name) || !(hasChoices || isActive);
      control.classList.toggle("active", isActive);
    }
    clearButton.hidden = !controls.some(([name, control, , isActive]) => isActive && !control.hidden && name !== "against");
    element.hidden = controls.every(([, control]) => control.hidden);
  };
  const element = createElement("div", { class: "toolbar filters", role: "group", "aria-label": "Filters" }, metricSelect, hostPicker.element, processSelect, threadSelect, rangeButton, comparisonSelect, clearButton);
  return { element, render };
}

/** @param {Model} model @returns {Component} */
function createHostPicker(model) {
  const hosts = listHostsByName(model).map((host) => model.data.hosts[host]);
  const summary = createElement("summary", { "aria-label": "Hosts" });
  const list = createElement("div");
  const input = createElement("input", { type: "search", placeholder: "Find a host", "aria-label": "Find a host", oninput: () => render() });
  const element = createElement("details", { class: "picker", ontoggle: () => render() }, summary, createElement("div", { class: "menu" }, input, list));
  const entries = hosts.map((host) => {
    const onchange = () => model.update({ host: checkbox.checked ? [...model.state.host, host] : model.state.host.filter((name) => name !== host), pid: "", tid: "" });
    const checkbox = createElement("input", { type: "checkbox", onchange });
    return { host, checkbox, label: createElement("label", {}, checkbox, host) };
  });
  setChildren(list, entries.map((entry) => entry.label));
  document.addEventListener("pointerdown", ({ target }) => {
    if (target instanceof Node && !element.contains(target)) element.open = false;
  });
  element.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !element.open) return;
    event.stopPropagation();
    element.open = false;
    summary.focus();
  });
  const render = () => {
    const selectedHosts = model.state.host;
    summary.textContent = selectedHosts.length === 1 ? selectedHosts[0] : selectedHosts.length > 0 ? formatCount(selectedHosts.length, "host") : `All ${formatCount(hosts.length, "host")}`;
    for (const { host, checkbox, label } of element.open ? entries : []) {
      checkbox.checked = selectedHosts.includes(host);
      label.hidden = !host.toLowerCase().includes(input.value.toLowerCase());
    }
  };
  return { element, render };
}

/**
 * Creates a menu whose options are a name, or a name and an id.
 * @param {string} label @param {(name: string, id: string) => void} onChange
 */
function createIdentitySelect(label, onChange) {
  const onchange = () => onChange(select.value.slice(select.value.indexOf(":") + 1), select.value.split(":")[0]);
  const select = createElement("select", { "aria-label": label, onchange });
  return select;
}

/** @param {string} name @param {string} id */
function encodeIdentity(name, id) {
  return `${id}:${name}`;
}

/** @param {ReportData} data @param {Float64Array} threadWeights @param {Scope} scope */
function listIdentityOptions({ hosts, processes, threads }, threadWeights, scope) {
  const hostMask = hosts.map((host) => includesHost(scope, host));
  const processWeights = new Map(processes.filter((process) => hostMask[process.host]).map((process) => [process, 0]));
  const threadEntries = [];
  for (let index = 0; index < threads.length; index++) {
    const [{ process, id, name }, weight] = [threads[index], threadWeights[index]];
    if (weight === 0 || !hostMask[process.host]) continue;
    processWeights.set(process, (processWeights.get(process) ?? 0) + weight);
    if (includesProcess(scope, process)) threadEntries.push({ name, id, weight, host: process.host });
  }
  const processEntries = [...processWeights].map(([{ name, pid, host }, weight]) => ({ name, id: pid, weight, host }));
  return { processes: buildOptions("All processes", processEntries), threads: buildOptions("All threads", threadEntries) };
}

/**
 * Returns an option for each name, and on one host, one for each id that has no name or shares it.
 * @param {string} defaultLabel @param {{ name: string, id: string, weight: number, host: number }[]} entries
 */
function buildOptions(defaultLabel, entries) {
  /** @type {Map<string, { count: number, weight: number }>} */
  const names = new Map();
  for (const { name, weight } of entries) {
    const sums = names.get(name) ?? { count: 0, weight: 0 };
    if (sums.count++ === 0) names.set(name, sums);
    sums.weight += weight;
  }
  const topNames = [...names].filter(([name]) => name).sort((a, b) => b[1].weight - a[1].weight || compareNames(a[0], b[0]));
  // An option has no host, so it would also select the same id on another host.
  const hasOneHost = entries.every(({ host }) => host === entries[0].host);
  const topEntries = selectFirst(entries.filter(({ name, id }) => hasOneHost && id && (!name || names.get(name)?.count !== 1)), MAX_ID_OPTION_COUNT, (a, b) => b.weight - a.weight);
  const options = [
    ...topNames.slice(0, MAX_NAME_OPTION_COUNT).map(([name, { count }]) => [encodeIdentity(name, ""), count > 1 ? `${name} (${count})` : name]),
    ...topEntries.map(({ name, id }) => [encodeIdentity(name, id), `${name} ${id}`.trim()]),
  ];
  return [[encodeIdentity("", ""), defaultLabel], ...options];
}

/**
 * Lists the same options whatever the filters are, and disables those that need another filter.
 * @param {Model} model @param {HTMLSelectElement} select
 */
function setComparisonOptions(model, select) {
  const { data } = model;
  const [scope, comparison] = [model.getScope(), model.getComparison()];
  const choices = [
    ...(data.metrics.some((metric) => metric.baselineNodes.length > 0) ? ["baseline"] : []),
    ...(data.hosts.length > 1 ? ["others"] : []),
    ...(data.time.bucketCount > 1 ? ["before", "after"] : []),
    ...(data.hosts.length > 1 ? listHostsByName(model).map((host) => `host:${data.hosts[host]}`) : []),
  ];
  const options = choices.map((against) => [against, `Against ${describeComparison(against)}`]);
  setOptions(select, [["none", "No comparison"], ...options], comparison, `Against ${describeComparison(comparison)}`);
  for (const option of select.options) {
    if (option.value === "baseline") option.disabled = model.getMetric().baselineNodes.length === 0;
    if (["others", "before", "after"].includes(option.value)) option.disabled = !resolveComparison(data, scope, option.value);
  }
}
