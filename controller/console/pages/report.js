// A job's report. It is the page of `fleetcap report --html`, in a frame that cannot reach the session.

import { API, get } from "../api.js";
import { showBaselineDialog } from "../baseline.js";
import { fill, go, h, url } from "../dom.js";
import { ask, button, empty, field, input, link } from "../parts.js";
import { renderReportFrame } from "../report-frame.js";
import { sentence } from "../words.js";

const EXPORTS = { pprof: "pprof", speedscope: "speedscope", folded: "Folded stacks" };

/** `onUnreadable`, if given, is called instead of showing that the job's files yield no report. */
export function reportTab(job, query, signal, onUnreadable) {
  const path = `/jobs/${job.id}/report`;
  const toolbar = h("div.actions.report-tools");
  const content = h("div.report", empty("Analyzing the files…", "The result is cached for later requests."));
  const drawToolbar = (summary) => fill(toolbar,
    Object.keys(query).length > 0 && link(path, "Clear filters"),
    button(query.baseline ? ["Baseline: ", h("span.mono", query.baseline)] : "Compare", () => showBaselineDialog(job, query, summary?.outliers ?? []), "small"),
    button("Filter", () => narrowing(job, path, query), "small"),
    summary && [renderExportMenu(job, path, query, summary), renderFullWindowToggle()]);
  const load = async () => {
    let summary;
    while (!summary) summary = await get(path, { ...query, format: "summary" }, signal);
    drawToolbar(summary);
    fill(content, renderReportFrame(url(API + path, { ...query, format: "html" }), signal));
  };
  load().catch((error) => {
    if (signal.aborted) return;
    if (onUnreadable && [400, 409].includes(error.status)) return onUnreadable();
    if (Object.keys(query).length > 0) drawToolbar();
    fill(content, empty("Report unavailable", sentence(error.message)));
  });
  return { toolbar, content };
}

function narrowing(job, path, query) {
  const text = (name, label, placeholder) => field(label, input(name, query[name], { placeholder }));
  const moment = (name, label) => field(label, input(name, query[name], { placeholder: "Mark, 30s or time", list: "marks" }));
  ask({
    title: "Filter the report",
    body: [
      h("div.fields", text("on", "Hosts", "Selector"), text("app_code", "Application code", "Globs, such as Shop.*"), moment("from", "From"), moment("to", "To")),
      h("div.fields", text("baseline", "Baseline job", "This job"), text("baseline_on", "Baseline hosts", "Selector"), moment("baseline_from", "Baseline start"), moment("baseline_to", "Baseline end")),
      h("datalist", { id: "marks" }, job.marks.map((mark) => h("option", { value: mark.text }))),
    ],
    confirm: "Apply",
    send: (values) => go(url(path, { metric: query.metric, ...values })),
  });
}

function renderExportMenu(job, path, query, { has_stacks }) {
  const save = (format, text, name = true) => h("a.button", { href: url(API + path, { ...query, format }), download: name }, text);
  const menu = h("div.menu.export", { id: "export", popover: true, onclick: () => menu.hidePopover() },
    save("html", "HTML", `${job.id}.html`), has_stacks && Object.entries(EXPORTS).map(([format, text]) => save(format, text)));
  return [h("button.button.small", { popovertarget: "export" }, "Export"), menu];
}

/** While it has the class `active`, the style sheet hides everything except the frame and this button. */
function renderFullWindowToggle() {
  const toggle = () => fill(control, control.classList.toggle("active") ? "Exit full window" : "Full window");
  const control = button("Full window", toggle, "small.full-window");
  return control;
}
