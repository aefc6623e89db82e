// @ts-check
// Makes the static list of findings selectable, and finds the view that shows each one's evidence.

import { addWordBreaks, createElement } from "./dom.js";
import { encodeRange } from "./filters.js";
import { DEFAULT_STATE } from "./state.js";
import { hasTimeline } from "./timeline-view.js";

/** @import { Model } from "./model.js" */
/** @import { Finding, ReportData } from "./payload.js" */
/** @import { State } from "./state.js" */

/**
 * The metric of a summary, which has no evidence of its own.
 * @type {Record<string, string>}
 */
const SUMMARY_METRICS = { allocation: "allocations", exceptions: "exceptions", lock_contention: "contention" };

/** The static text has whole names, so that a search of the file finds them. */
export function addWordBreaksToFindings() {
  for (const paragraph of document.querySelectorAll(".finding p, .finding li")) {
    for (const node of [...paragraph.childNodes]) {
      if (node instanceof Text) node.replaceWith(...addWordBreaks(node.data));
    }
  }
  // A line must not break between the hyphens of an option.
  for (const code of document.querySelectorAll(".finding code")) {
    code.replaceChildren(...(code.textContent ?? "").split(/(--\S+)/).map((part, index) => (index % 2 ? createElement("span", { class: "option" }, part) : part)));
  }
}

/**
 * Returns a function that marks the selected finding.
 * @param {Model} model
 */
export function connectFindings(model) {
  const items = [...document.querySelectorAll(".finding")];
  for (const [index, item] of items.entries()) {
    item.addEventListener("click", (event) => {
      const { target, ctrlKey, metaKey } = /** @type {MouseEvent} */ (event);
      const isInDetails = target instanceof Element && target.closest("details");
      const isSelectingText = item.contains(getSelection()?.focusNode ?? null) && !getSelection()?.isCollapsed;
      if (isInDetails || isSelectingText || ctrlKey || metaKey) return;
      event.preventDefault();
      selectFinding(model, index);
      // In the single-column layout, the evidence is below the findings.
      if (document.documentElement.scrollHeight > innerHeight) document.querySelector("main")?.scrollIntoView();
    });
  }
  return () => {
    for (const [index, item] of items.entries()) item.ariaCurrent = String(index) === model.state.finding ? "true" : null;
  };
}

/** @param {Model} model @param {number} index */
export function selectFinding(model, index, replacesHistoryEntry = false) {
  const finding = model.data.findings[index];
  if (!finding) return;
  const { theme, sidebar, sort } = model.state;
  model.state = { ...DEFAULT_STATE, theme, sidebar, sort, finding: String(index), ...locateEvidence(model.data, finding) };
  model.update({ zoom: model.state.view === "" ? model.findFunctionPath() : "" }, replacesHistoryEntry);
}

/** @param {ReportData} data @param {Finding} finding @returns {Partial<State>} */
function locateEvidence(data, finding) {
  const { kind, subject } = finding;
  const { tables } = data;
  const state = { host: finding.host && data.hosts.length > 1 ? [finding.host] : [], function: finding.function ?? "" };
  const metric = data.metrics.find(({ id }) => id === (finding.metric ?? SUMMARY_METRICS[kind]));
  if (kind === "dependency" && tables.dependencies.rows.length > 0) return { ...state, view: "dependencies", row: subject ?? "" };
  if (kind === "latency" && tables.routes.rows.length > 0) return { ...state, view: "requests", row: subject ?? "" };
  if (kind.startsWith("memory") && tables.retention.rows.some((row) => row.root === subject)) return { ...state, view: "memory", row: subject ?? "" };
  // A summary names the innermost function, which can be a library's.
  if (metric && !finding.metric && !finding.function) return { ...state, metric: metric.id, mode: "inverted", code: "all" };
  if (metric) return { ...state, ...locateProcess(data, finding), metric: metric.id, range: metric.untimedWeight === 0 ? locateRange(data, finding) : "" };
  if (["deadlock", "blocking", "lock_contention"].includes(kind) && tables.thread_groups.rows.length > 0) return { ...state, view: "threads" };
  if (["gc", "memory", "memory_leak"].includes(kind) && tables.gc.rows.length + tables.heap.rows.length > 0) return { ...state, view: "memory" };
  if (["memory", "memory_leak", "native_memory", "handles", "crash"].includes(kind) && hasTimeline(data)) {
    return { ...state, ...locateProcess(data, finding), view: "timeline", series: kind === "handles" ? "counter-handles" : "counter-memory" };
  }
  const isAboutHosts = kind === "comparison" && data.hosts.length > 1 && !data.metrics.some(({ baselineNodes }) => baselineNodes.length > 0);
  return { ...state, view: isAboutHosts ? "hosts" : "" };
}

/**
 * Filters by name, because a finding covers all of a service's processes on its host.
 * @param {ReportData} data @param {Finding} finding
 */
function locateProcess({ hosts, processes }, finding) {
  const hostProcesses = processes.filter((process) => hosts[process.host] === finding.host);
  const name = hostProcesses.find((process) => process.pid === String(finding.pid))?.name ?? "";
  return { process: hostProcesses.some((process) => process.name !== name) ? name : "" };
}

/** @param {ReportData} data @param {Finding} finding */
function locateRange({ time }, { from_ms, to_ms }) {
  if (from_ms === null || to_ms === null || time.bucketCount === 0) return "";
  const [first, last] = [from_ms, to_ms].map((ms) => Math.min(Math.max(Math.floor((ms - time.startMs) / time.stepMs) + 1, 1), time.bucketCount));
  return encodeRange(time, [first, last]);
}
