// The lists of jobs, and of their newest files.

import { get, may, repeat } from "../api.js";
import { h, update } from "../dom.js";
import { badge, captureLink, card, empty, FILE_COLUMNS, filters, heading, link, pager, quiet, searchBox, select, table } from "../parts.js";
import { renderStopAllButton } from "../stop-all.js";
import { count, number, size, when } from "../words.js";

const [JOBS_ON_A_PAGE, TRACES_ON_A_PAGE] = [50, 15];
const STATES = [["", "Any state"], ["active", "Active"], ["succeeded", "Succeeded"], ["partial", "Partial"], ["failed", "Failed"], ["cancelled", "Cancelled"]];

const jobSearch = (query) => searchBox("search", query.search, "ID, recipe, host, app, ticket, reason or token");
export const captureCount = ({ counts }) => counts.pending + counts.running + counts.succeeded + counts.failed + counts.cancelled;

export function jobBadge(job) {
  if (job.ended_at) return badge(job.state);
  return badge(job.stopped ? "stopping" : job.paused ? "paused" : job.state);
}

export function jobTable(jobs) {
  const apm = ({ counts, ended_at }) => counts.apm_not_back > 0
    && badge(ended_at ? "overdue" : "off", `APM ${ended_at ? "not restored" : "off"} on ${number(counts.apm_not_back)}`);
  const outcome = (job) => (job.ended_at ? `${number(job.counts.succeeded)} of ${number(captureCount(job))} ok` : number(captureCount(job)));
  return table([
    ["Job", (job) => h("a", { href: `/jobs/${job.id}` }, h("span.name", job.recipe), " ", h("span.mono.quiet", job.id))],
    ["State", (job) => h("span.chips", jobBadge(job), apm(job))],
    ["Target", (job) => [job.app && `${job.app} on `, job.on ? h("code", job.on) : "named hosts"]],
    ["Captures", outcome, "tight"],
    ["Ticket", (job) => job.ref],
    ["Started", (job) => quiet(when(job.created_at), ` by ${job.by}`)],
  ], jobs);
}

/** Keeps a list fresh. A search is not repeated, since it may pass over every job on record. */
async function liveList({ query, signal }, load) {
  const list = h("div.stack.flush");
  const draw = async () => update(list, await load());
  await draw();
  if (!query.search && !query.before) repeat(signal, 3000, draw);
  return list;
}

function nothing(query, title, hint) {
  if (Object.keys(query).length) return empty("No results", "Use fewer search terms, or ", link(location.pathname, "clear the filters"), ".");
  return [empty(title, hint), h("div.actions.centred", captureLink({}, "Start a capture", "plain"))];
}

export async function jobsPage({ query, signal }) {
  const active = query.state === "active";
  const list = await liveList({ query, signal }, async () => {
    const jobs = await get("/jobs", { ...query, active, state: !active && query.state, limit: JOBS_ON_A_PAGE }, signal);
    if (!jobs.length) return nothing(query, "No jobs found", "A job runs a recipe on the selected hosts, and collects its artifacts.");
    return [jobTable(jobs), pager(query, "before", jobs.length === JOBS_ON_A_PAGE && jobs.at(-1).id)];
  });
  return [heading("Jobs", null, renderStopAllButton()), card(null, filters(jobSearch(query), select("state", query.state, STATES, { "aria-label": "State" })), list)];
}

export async function tracesPage({ query, signal }) {
  const list = await liveList({ query, signal }, async () => {
    const traces = await get("/traces", { ...query, limit: TRACES_ON_A_PAGE }, signal);
    if (!traces.length) return nothing(query, "No artifacts found", "Each job's files appear here as they are uploaded.");
    return [traces.map(filesOfJob), pager(query, "before", traces.length === TRACES_ON_A_PAGE && traces.at(-1).job.id)];
  });
  return [heading("Artifacts", "Files uploaded by hosts, newest job first."), card(null, filters(jobSearch(query)), list)];
}

function filesOfJob({ job, files, bytes, first }) {
  return h("section.trace",
    h("div.subheading",
      h("div.chips", h("a.name", { href: `/jobs/${job.id}` }, job.recipe, job.app && ` of ${job.app}`), jobBadge(job), job.ref && h("span.chip", job.ref), quiet(when(job.created_at), ` by ${job.by}`)),
      h("div.actions",
        link(`/jobs/${job.id}/files`, `${count(files, "file")}, ${size(bytes)}`),
        may("operator") && h("a.button.small", { href: `/jobs/${job.id}/report` }, "Report"))),
    table(FILE_COLUMNS, first.map((file) => ({ ...file, job: job.id }))));
}
