// @ts-check
// The timelines: a small one for the current metric, and a view with every metric and counter.

import { createElement, createEmptyMessage, setChildren, setOptions } from "./dom.js";
import { FULL_SCOPE } from "./filters.js";
import { formatUtc } from "./format.js";
import { memoize } from "./memoize.js";
import { buildMetricSeries, listCounterSeries, listMetricSeries } from "./series.js";
import { renderOmissionNote } from "./table.js";
import { Timeline } from "./timeline.js";
import { buildChartTrack, buildHostTracks, LINE_COLORS, listFilteredHosts, SUMMARY_LABELS } from "./tracks.js";

/** @import { Component, Model } from "./model.js" */
/** @import { ReportData } from "./payload.js" */

/** @param {ReportData} data */
export function hasTimeline({ time, metrics, tables }) {
  return time.bucketCount > 1 && (tables.counters.rows.length > 0 || metrics.some((metric) => metric.untimedWeight < metric.total));
}

/** @param {Model} model */
function getCurrentSeries(model) {
  const { all, selected } = model.getHostWeights();
  return { ...buildMetricSeries(model.getMetric(), all), selectedValues: selected };
}

/** @param {Model} model @returns {Component} */
export function createMetricTimeline(model) {
  const timeline = new Timeline(model, "Timeline");
  timeline.element.classList.add("compact");
  const render = () => {
    const { untimedWeight, total } = model.getMetric();
    timeline.setTracks(untimedWeight < total && hasTimeline(model.data) ? buildHostTracks(model, getCurrentSeries(model), 18) : []);
  };
  return { element: timeline.element, render };
}

/** @param {Model} model @returns {Component} */
export function createTimelineView(model) {
  const { data } = model;
  const [charts, hostRows] = [new Timeline(model, "Metrics and counters"), new Timeline(model, "Timeline")];
  const legend = createElement("p", { class: "legend" });
  const select = createElement("select", { onchange: () => model.update({ series: select.value }) });
  const message = createEmptyMessage("Nothing with a timestamp matches the filters.");
  const hint = `From ${formatUtc(data.time.startMs)}. Drag to select a range, and with Shift to select one to compare with.`;
  const element = createElement(
    "div",
    { class: "timelines" },
    createElement("div", { class: "status-line" }, createElement("p", { class: "hint" }, hint), legend),
    renderOmissionNote(data.tables.counters.omitted_count),
    charts.element,
    createElement("div", { class: "toolbar" }, createElement("label", {}, "Each host's", select)),
    hostRows.element,
    message,
  );
  const getMetricSeries = memoize(listMetricSeries);
  const getCounterSeries = memoize((/** @type {string} */ process, /** @type {string} */ pid) => listCounterSeries(data, { ...FULL_SCOPE, process, pid }));
  const render = () => {
    const { state } = model;
    const allSeries = [...getMetricSeries(data, model.getFleetThreadMask()), ...getCounterSeries(state.process, state.pid)];
    const selectedSeries = allSeries.find(({ id }) => id === (state.series || state.metric)) ?? allSeries.at(0);
    message.hidden = selectedSeries !== undefined;
    setOptions(select, allSeries.map(({ id, name }) => [id, name]), selectedSeries?.id ?? "");
    const hosts = listFilteredHosts(model);
    setChildren(legend, (hosts.length <= LINE_COLORS.length ? hosts.map((host) => data.hosts[host]) : SUMMARY_LABELS).map(createLineSwatch));
    charts.setTracks(allSeries.map((series) => buildChartTrack(model, series, series === selectedSeries)));
    const isCurrentMetric = data.metrics.length > 0 && selectedSeries?.id === model.getMetric().id;
    hostRows.setTracks(selectedSeries ? buildHostTracks(model, isCurrentMetric ? getCurrentSeries(model) : selectedSeries, 24) : []);
  };
  return { element, render };
}

/** @param {string} label @param {number} index */
function createLineSwatch(label, index) {
  const swatch = createElement("span", { class: "swatch" }, label);
  swatch.style.setProperty("--color", LINE_COLORS[index]);
  return swatch;
}
