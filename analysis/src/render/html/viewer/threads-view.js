// @ts-check
// Lists the threads of each process's last dump, grouped by state and stack.

import { createButton, createElement, createEmptyMessage, createFrameLabel, setChildren } from "./dom.js";
import { includesHost } from "./filters.js";
import { formatCount, formatList } from "./format.js";
import { toggleApplicationCode } from "./profile-view.js";
import { compileSearch } from "./search.js";
import { renderOmissionNote } from "./table.js";

/** @import { Component, Model } from "./model.js" */
/** @import { Frame } from "./payload.js" */

/**
 * @typedef {object} ThreadGroup
 * @property {string} label The state and the wait reason.
 * @property {Frame[]} stack
 * @property {boolean} isSelected Whether `stack` has the selected function.
 * @property {number} stackCount
 * @property {number} threadCount
 * @property {Map<string, number>} hosts The thread count of each.
 * @property {Set<string>} names
 */

const GROUP_PAGE_SIZE = 50;

/** @param {Model} model @returns {Component} */
export function createThreadsView(model) {
  const { tables } = model.data;
  const checkbox = createElement("input", { type: "checkbox", onchange: () => toggleApplicationCode(model) });
  const input = createElement("input", { type: "search", placeholder: "Search (regex)", "aria-label": "Search stacks and thread names", oninput: () => model.update({ search: input.value, match: "" }, true) });
  const summary = createElement("p", { class: "hint", role: "status", "aria-label": "Thread count" });
  const list = createElement("div", { class: "cards" });
  const toolbar = createElement("div", { class: "toolbar" }, createElement("label", { class: "toggle" }, checkbox, "Application code"), summary, createElement("div", { class: "search" }, input));
  let visibleCount = GROUP_PAGE_SIZE;
  const showMoreGroups = () => {
    visibleCount *= 3;
    render();
  };
  const render = () => {
    const { state } = model;
    checkbox.checked = state.code !== "all";
    if (input.value !== state.search) input.value = state.search;
    const groups = listStackGroups(model, checkbox.checked);
    summary.textContent = `${formatCount(groups.reduce((sum, group) => sum + group.threadCount, 0), "thread")} in ${formatCount(groups.length, "group")}, with the innermost frame first`;
    setChildren(
      list,
      groups.slice(0, visibleCount).map((group) => renderThreadGroup(group, checkbox.checked)),
      groups.length === 0 && createEmptyMessage("No thread matches the filters."),
      groups.length > visibleCount && createButton("Show more groups", showMoreGroups, { class: "link" }),
      renderOmissionNote(tables.thread_groups.omitted_count),
    );
  };
  return { element: createElement("div", { class: "threads" }, toolbar, list), render };
}

/**
 * Returns the groups that pass the filters. With only application code, stacks that differ in nothing
 * but folded frames form one group.
 * @param {Model} model @param {boolean} isApplicationOnly
 */
function listStackGroups({ data, state }, isApplicationOnly) {
  const isMatch = compileSearch(state.search);
  /** @type {Map<string, ThreadGroup>} */
  const groups = new Map();
  for (const row of data.tables.thread_groups.rows) {
    /** @type {Frame[]} */
    const stack = row.frames.map((/** @type {number} */ frame) => data.frames[frame]);
    if (state.search && !row.names.some(isMatch) && !stack.some(({ name }) => isMatch(name))) continue;
    const label = row.wait_reason ? `${row.state}: ${row.wait_reason}` : row.state;
    const keyFrames = isApplicationOnly && row.function ? stack.filter(({ category }, index) => index === 0 || category === "application") : stack;
    const key = JSON.stringify([label, keyFrames.map(({ name }) => name)]);
    /** @type {[string, number][]} */
    const hosts = row.hosts.filter((/** @type {[string, number]} */ [host]) => includesHost(state, host));
    if (hosts.length === 0) continue;
    const isSelected = stack.some(({ name }) => name === state.function);
    const group = groups.get(key) ?? { label, stack, isSelected, stackCount: 0, threadCount: 0, hosts: new Map(), names: new Set() };
    groups.set(key, group);
    group.stackCount++;
    for (const name of row.names) group.names.add(name);
    for (const [host, count] of hosts) {
      group.hosts.set(host, (group.hosts.get(host) ?? 0) + count);
      group.threadCount += count;
    }
  }
  /** @param {ThreadGroup} group */
  const getPriority = ({ isSelected, stack }) => 2 * Number(isSelected) + Number(stack.some(({ category }) => category === "application"));
  return [...groups.values()].sort((a, b) => getPriority(b) - getPriority(a) || b.threadCount - a.threadCount);
}

/** @param {ThreadGroup} group @param {boolean} isApplicationOnly */
function renderThreadGroup({ label, stack, isSelected, stackCount, threadCount, hosts, names }, isApplicationOnly) {
  const hostCounts = [...hosts].sort((a, b) => b[1] - a[1]).map(([host, count]) => (hosts.size > 1 ? `${host} (${count})` : host));
  const hints = [
    names.size > 0 && `Named ${formatList([...names])}.`,
    stack.length === 0 && "The stack is unknown.",
    stackCount > 1 && `The folded frames are those of the most common of ${stackCount} stacks.`,
  ];
  return createElement(
    "article",
    { class: "card", "aria-current": isSelected || undefined },
    createElement("h2", {}, formatCount(threadCount, "thread"), " ", createElement("span", { class: "badge" }, label), " ", createElement("span", { class: "hint" }, `on ${formatList(hostCounts)}`)),
    createElement("p", { class: "hint" }, hints.filter(Boolean).join(" ")),
    createElement("div", { class: "stack" }, isApplicationOnly ? foldStack(stack) : stack.map(createFrameLabel)),
  );
}

/**
 * Collapses each run of frames outside application code. The innermost frame shows what the thread
 * waits in, so it stays.
 * @param {Frame[]} stack
 */
function foldStack(stack) {
  /** @type {Frame[][]} */
  const runs = [];
  for (const [index, frame] of stack.entries()) {
    if (index > 1 && frame.category !== "application" && stack[index - 1].category !== "application") runs[runs.length - 1].push(frame);
    else runs.push([frame]);
  }
  return runs.map((run) => (run.length === 1 ? createFrameLabel(run[0]) : createElement("details", {}, createElement("summary", {}, `${run.length} library and runtime frames`), run.map(createFrameLabel))));
}
