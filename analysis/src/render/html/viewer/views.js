// @ts-check
// Lists the views, with the data that each needs and the filters that apply to it.

import { renderDependencySections, renderRequestSections } from "./calls-view.js";
import { renderDetailSections } from "./details-view.js";
import { createElement, createEmptyMessage, setChildren } from "./dom.js";
import { MatrixView } from "./matrix-view.js";
import { MEMORY_TABLES, renderMemorySections } from "./memory-view.js";
import { createProfileView } from "./profile-view.js";
import { createThreadsView } from "./threads-view.js";
import { createTimelineView, hasTimeline } from "./timeline-view.js";

/** @import { Child } from "./dom.js" */
/** @import { FilterName } from "./filter-bar.js" */
/** @import { Component, Model } from "./model.js" */
/** @import { ReportData } from "./payload.js" */

/** @typedef {{ id: string, label: string, filters: FilterName[], create: (model: Model) => Component }} View */

/**
 * Returns the views that have data. The first is the default.
 * @param {ReportData} data @returns {View[]}
 */
export function listViews(data) {
  /** @param {string[]} names */
  const hasRows = (...names) => names.some((name) => data.tables[name].rows.length > 0);
  const hasStacks = data.metrics.length > 0;
  /** @type {FilterName[]} */
  const sampleFilters = ["host", "process", "thread", "range"];
  /** @type {(View | false)[]} */
  const views = [
    hasStacks && { id: "profile", label: "Profile", filters: ["metric", ...sampleFilters, "against"], create: createProfileView },
    hasStacks && data.hosts.length > 1 && { id: "hosts", label: "Hosts", filters: ["metric", ...sampleFilters], create: (model) => new MatrixView(model) },
    hasRows("thread_groups") && { id: "threads", label: "Threads", filters: ["host"], create: createThreadsView },
    hasRows(...MEMORY_TABLES) && defineSectionView("memory", "Memory", renderMemorySections),
    hasRows("routes", "slowest_requests") && defineSectionView("requests", "Requests", renderRequestSections),
    hasRows("dependencies") && defineSectionView("dependencies", "Dependencies", renderDependencySections),
    hasTimeline(data) && { id: "timeline", label: "Timeline", filters: sampleFilters, create: createTimelineView },
    defineSectionView("details", "Details", renderDetailSections),
  ];
  return views.filter((view) => view !== false);
}

/** @param {string} id @param {string} label @param {(model: Model) => Child[]} renderSections @returns {View} */
function defineSectionView(id, label, renderSections) {
  /** @param {Model} model */
  const create = (model) => {
    const element = createElement("div", { class: "cards" });
    const render = () => {
      const sections = renderSections(model).filter(Boolean);
      const rangeNote = model.state.range !== "" && createElement("p", { class: "warning-text", role: "note" }, "These tables cover the whole recording, not the selected time range.");
      setChildren(element, rangeNote, sections.length > 0 ? sections : createEmptyMessage("The files have no samples, exceptions, allocations or counters."));
    };
    return { element, render };
  };
  return { id, label, filters: ["host"], create };
}
