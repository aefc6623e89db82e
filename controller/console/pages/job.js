// A job, as it runs and afterwards.

import { get, isFullAdmin, may, now, post, repeat } from "../api.js";
import { fill, h, redirect, update, url } from "../dom.js";
import { renderDownloadLink, renderFileActions } from "../job-files.js";
import { ask, badge, button, captureLink, card, empty, facts, field, FILE_COLUMNS, filters, heading, hostLink, input, link, notice, pager, quiet, searchBox, select, table, toast } from "../parts.js";
import { clock, count, dateOf, millis, number, sentence, size, span, when } from "../words.js";
import { workItemPanel } from "../work-item.js";
import { MORE_OPTIONS, PARAM } from "./capture.js";
import { captureCount, jobBadge } from "./jobs.js";
import { reportTab } from "./report.js";

const PAGE = 100;
const LOGS_AT_ONCE = 20;
const KINDS = [["", "All captures"], ["running", "Running"], ["failed", "Failed"], ["apm_not_back", "APM not restored"]];

const hasReport = ({ job, files }) => Boolean(job.ended_at) && files > 0 && may("operator");

/** Without `requestedTab` and a query, the page shows the captures until the job ends, and then the report. */
export async function jobPage({ query, signal }, reference, requestedTab) {
  const filter = { host: query.host, only: query.only, after: query.after, limit: PAGE };
  let view = await get(`/jobs/${reference}/captures`, filter, signal);
  const { id } = view.job;
  const isDefaultTab = !requestedTab && !Object.keys(query).length;
  const tab = requestedTab ?? (isDefaultTab && hasReport(view) ? "report" : "captures");
  const [top, tabList, list, side] = [h("div.stack"), h("div"), h("div"), h("div.stack")];
  const assignment = workItemPanel(`/jobs/${id}`, signal);
  const draw = () => {
    update(top, header(view), progress(view), warnings(view.job, tab));
    update(tabList, tabs(view, tab));
    update(list, tab === "files" ? files(view, query) : captures(view.job, query));
    update(side, marks(view.job), details(view));
  };
  const reopen = () => {
    const dialog = document.querySelector("dialog[open]");
    if (dialog) dialog.addEventListener("close", reopen, { signal });
    else redirect(location.pathname + location.search + location.hash);
  };
  draw();
  repeat(signal, 250, async () => {
    const previous = view;
    view = await get(`/jobs/${id}/captures`, { ...filter, since: view.job.version }, signal);
    draw();
    if ((isDefaultTab || tab === "report") && hasReport(view) !== hasReport(previous)) reopen();
  });

  const isLarge = captureCount(view.job) > 10 || Object.keys(query).length > 0;
  const narrowing = isLarge && filters(searchBox("host", query.host, "Host"), select("only", query.only, KINDS, { "aria-label": "Capture filter" }));
  const needsRole = (what) => card(null, empty(`${what} needs the role operator`, "It can contain data from an app's memory."));
  const tabRow = (toolbar) => h("div.tab-row", tabList, toolbar);
  if (tab === "report" && may("operator")) {
    const { toolbar, content } = reportTab(view.job, query, signal, isDefaultTab && (() => redirect(`/jobs/${id}/captures`)));
    return [top, tabRow(toolbar), content];
  }
  if (tab === "report") return [top, tabRow(), needsRole("A report")];
  if (tab === "logs") return [top, tabRow(), may("operator") ? await logs(view.job, query, signal) : needsRole("A log")];
  return [top, tabRow(), h("div.split", card(null, narrowing, list), h("aside.stack", side, assignment))];
}

/** Returns the values of the capture form that repeat the job. */
function buildRepeatQuery({ job, request }) {
  const params = Object.entries(job.params).map(([name, value]) => [PARAM + name, String(value)]);
  const options = MORE_OPTIONS.map((name) => [name, request[name]]);
  const hasAllCaptures = job.captures.length === captureCount(job);
  const on = job.on ?? (hasAllCaptures && `name in (${[...new Set(job.captures.map((capture) => capture.host))]})`);
  return { recipe: job.recipe, on, app: job.app, for: job.for, ref: job.ref, reason: job.reason, alert: job.alert, ...Object.fromEntries([...options, ...params]) };
}

function header(view) {
  const { job, can_snapshot, can_pause } = view;
  const isRecorderJob = job.by.startsWith("recorder:");
  const act = (action, key) => post(`/jobs/${job.id}/actions`, action, key);
  const direct = (text, action, done) => button(text, () => act(action).then(() => toast(done), (error) => toast(error.message, "bad")));
  const asking = (text, dialog, action, kind) => button(text, () => ask({ confirm: text, ...dialog, send: (values, key) => act({ action, ...values }, key) }), kind);
  const mark = asking("Mark", { title: "Add a mark", body: field("Text", input("text", null, { required: true }), "Marks appear on the report's plots, and can start or end its time range.") }, "mark");
  const steering = [
    can_snapshot && !isRecorderJob && direct("Snapshot", { action: "snapshot" }, "Snapshot requested."),
    mark,
    asking("Extend", { title: "Extend the job", body: field("By", input("by", "1m", { required: true }), job.suspends_apm && "APM remains disabled for the additional time.") }, "extend"),
    can_pause && (job.paused ? direct("Resume", { action: "resume" }, "Resume requested.") : direct("Pause", { action: "pause" }, "Pause requested. The deadline does not change.")),
    asking("Stop", { title: "Stop the job?", kind: "danger", body: h("p", "Each host uploads the data collected so far, and rolls back its changes.") }, "stop", "danger"),
  ];
  const afterwards = [renderFileActions(view), !isRecorderJob && captureLink(buildRepeatQuery(view), "Run again", "plain")];
  const line = [h("span.mono", job.id), " · ", job.app && `${job.app} on `, job.on ? h("code", job.on) : "named hosts", " · started ", when(job.created_at), ` by ${job.by}`];
  const apm = job.ended_at && job.suspends_apm && !job.counts.apm_not_back && badge("restored", "APM in its original state");
  return heading([job.recipe, jobBadge(job), apm], line, may("operator") && (job.ended_at ? afterwards : !job.stopped && steering));
}

function progress({ job }) {
  if (job.ended_at) return null;
  const recording = job.captures.filter((each) => ["recording", "paused"].includes(each.phase));
  const deadline = !job.stopped && recording.map((each) => each.deadline).filter(Boolean).sort().at(-1);
  const length = millis(job.for) || 1;
  const counts = ["pending", "running", "succeeded", "failed", "cancelled"].filter((state) => job.counts[state]);
  const doing = job.stopped ? "Stopping" : job.captures.some((each) => each.recorded) ? "Finishing" : "Starting";
  return h("section.card.padded.progress",
    h("div.subheading",
      h("strong", deadline ? [job.paused ? "Paused, " : "Recording, ", when(deadline, "left")] : `${doing}…`),
      quiet(counts.map((state) => `${number(job.counts[state])} ${state}`).join(" · "))),
    h("progress", { "aria-label": "Time recorded", max: length, value: deadline && length - (Date.parse(deadline) - now()), "data-until": deadline }));
}

function warnings(job, tab) {
  const notBack = job.counts.apm_not_back;
  const which = link(url(`/jobs/${job.id}/captures`, { only: "apm_not_back" }), count(notBack, "capture"));
  return [
    notBack > 0 && (job.ended_at
      ? notice("bad", h("strong", "The APM restore is not confirmed "), "for ", which, ". ", link("/", "The Fleet page"), " shows the reason.")
      : notice("warn", h("strong", "APM is off "), "for ", which, ". Each host restores APM automatically, even if the network fails.")),
    tab === "report" && job.counts.failed > 0
      && notice("warn", link(url(`/jobs/${job.id}/captures`, { only: "failed" }), count(job.counts.failed, "capture"), " failed"), ", so the report may be incomplete."),
    job.warnings.slice(0, 5).map((warning) => notice("plain", sentence(warning))),
  ];
}

function tabs({ job, files }, current) {
  const tab = (name, text, figure) => h("a", { href: `/jobs/${job.id}/${name}`, "aria-current": name === current && "page" }, text, figure > 0 && h("span.chip", number(figure)));
  return h("nav.tabs", { "aria-label": "Job sections" }, tab("report", "Report"), tab("captures", "Captures", captureCount(job)), tab("files", "Files", files), tab("logs", "Logs"));
}

const nextPage = (job, query) => pager(query, "after", job.captures.length === PAGE && job.captures.at(-1).id.split("-")[1]);

function captures(job, query) {
  if (!job.captures.length) return empty("No capture matches");
  const state = (each) => [
    badge(each.phase === "done" ? each.state : each.phase),
    each.error && h("p.wrong", sentence(each.error)),
    each.warnings.map((warning) => h("p.quiet", sentence(warning))),
  ];
  const bytes = (each) => each.artifacts.reduce((sum, file) => sum + file.size, 0);
  const columns = [
    ["Host", (each) => hostLink(each.host), "tight"],
    job.app && ["App", (each) => each.app && [each.app, " ", quiet(each.pid)], "tight"],
    ["State", state],
    ["APM", (each) => (each.apm === "untouched" ? quiet(each.apm) : badge(each.apm)), "tight"],
    ["Files", (each) => each.artifacts.length > 0 && link(url(`/jobs/${job.id}/files`, { host: each.host }), `${count(each.artifacts.length, "file")}, ${size(bytes(each))}`), "figure"],
    ["", (each) => may("operator") && link(url(`/jobs/${job.id}/logs`, { host: each.host }), "Log"), "end"],
  ];
  return [table(columns.filter(Boolean), job.captures), nextPage(job, query)];
}

function files(view, query) {
  const { job, files, bytes, files_deleted } = view;
  const rows = job.captures.flatMap(({ host, artifacts }) => artifacts.map((file) => ({ ...file, host, job: job.id })));
  if (files_deleted) return empty("The files were deleted");
  if (!files) return empty("No files", job.ended_at ? "The job produced none. Check the logs." : "Files are uploaded after each snapshot, and when the job ends.");
  return [
    rows.length ? table(FILE_COLUMNS, rows) : empty("These captures have no files"),
    nextPage(job, query),
    h("div.foot.subheading", `The job has ${count(files, "file")}, ${size(bytes)}.`, !job.ended_at && renderDownloadLink(view, "small")),
  ];
}

async function logs(job, query, signal) {
  const hosts = [...new Set(job.captures.map((each) => each.host))];
  const host = hosts.includes(query.host) ? query.host : captureCount(job) > LOGS_AT_ONCE && hosts[0];
  const list = h("div");
  const one = ({ host, app, log }) => h("section.log", h("h3", host, app && quiet(` ${app}`)), log ? h("pre", { tabindex: 0 }, log) : h("p.quiet", "No output yet."));
  const draw = async () => update(list, (await get(`/jobs/${job.id}/logs`, { host }, signal)).map(one));
  if (hosts.length) await draw();
  else fill(list, empty("No capture matches"));
  if (hosts.length && !job.ended_at) repeat(signal, 2000, draw);
  return card(null, filters(searchBox("host", query.host, "Host")), list,
    host && !query.host && h("p.foot", "Logs of a large job are shown for one host at a time."));
}

function marks(job) {
  return job.marks.length > 0 && card("Marks", h("ol.marks.padded", job.marks.map((mark) => h("li", quiet(clock(mark.at)), h("span", mark.text, " ", quiet(`by ${mark.by}`))))));
}

function details({ job, request }) {
  return card("Details", h("div.padded", facts([
    ["Started", dateOf(job.created_at)],
    ["Elapsed", job.ended_at && span(Date.parse(job.ended_at) - Date.parse(job.created_at))],
    ["Duration", job.for],
    ["Snapshot interval", request.snapshot_every],
    ["Stop timeout", job.stop_timeout],
    ...Object.entries(job.params).map(([name, value]) => [name, h("code", String(value))]),
    ["Ticket", job.ref && link(url("/jobs", { ref: job.ref }), job.ref)],
    ["Reason", job.reason],
    ["Alert", job.alert && h("a.mono", { href: `/alerts/${job.alert}` }, job.alert)],
    ["Files", job.kept && "Exempt from retention"],
    ["Audit", isFullAdmin() && link(url("/audit", { job: job.id }), "View entries")],
  ])));
}
