// @ts-check
// The dialog that selects a report's baseline: another job, other hosts, or the time before a mark.

import { get } from "./api.js";
import { fill, h, url } from "./dom.js";
import { empty, quiet, searchBox, showDialog } from "./parts.js";
import { sentence, when } from "./words.js";

/**
 * @typedef {object} Job
 * @property {string} id
 * @property {string} recipe
 * @property {string | null} on
 * @property {string | null} app
 * @property {string | null} ref
 * @property {string} created_at
 * @property {{ text: string }[]} marks
 */

const MAX_LISTED_JOBS = 20;
const MAX_LISTED_OUTLIERS = 3;

/**
 * @param {Job} job
 * @param {Record<string, string>} query The report's current parameters.
 * @param {string[]} outliers
 */
export function showBaselineDialog(job, query, outliers) {
  const path = `/jobs/${job.id}/report`;
  const renderShortcut = (/** @type {string} */ text, /** @type {object} */ parameters) =>
    h("a.button.small", { href: url(path, parameters) }, text);
  const mark = job.marks.at(-1)?.text;
  const shortcuts = [
    outliers.slice(0, MAX_LISTED_OUTLIERS).map((host) =>
      renderShortcut(`Compare ${host} with other hosts`, { on: `name=${host}`, baseline_on: `name!=${host}` })),
    Boolean(mark) && renderShortcut("Compare before and after the last mark", { from: mark, baseline_to: mark }),
  ];
  const search = searchBox("search", null, "Search jobs by ID, recipe, host, app or ticket");
  const list = h("div.choices", empty("Loading the jobs…"));
  const signal = showDialog("Compare with a baseline", [h("div.actions", shortcuts), h("div.field", h("h3", "Baseline job"), search), list]);

  // The baseline's filters would refer to the hosts and marks of the previous baseline.
  const filters = Object.fromEntries(Object.entries(query).filter(([name]) => !name.startsWith("baseline")));
  const loadJobs = async () => {
    const text = search.value;
    const content = await listCandidates(job, text, signal).then(
      (jobs) => jobs.length
        ? jobs.map((candidate) => renderChoice(candidate, url(path, { ...filters, baseline: candidate.id }), candidate.id === query.baseline))
        : empty("No other job with files was found"),
      (error) => empty("Cannot list the jobs", sentence(error.message)));
    if (text === search.value) fill(list, content);
  };
  search.addEventListener("change", loadJobs);
  loadJobs();
}

/**
 * Lists the newest jobs that have files. Those with the recipe and app of `job` come first.
 * @param {Job} job
 * @param {string} search
 * @param {AbortSignal} signal
 */
async function listCandidates(job, search, signal) {
  /** @type {Job[]} */
  const jobs = await get("/jobs", { with_files: true, search, limit: MAX_LISTED_JOBS + 1 }, signal);
  const getRank = (/** @type {Job} */ { recipe, app }) => (recipe !== job.recipe ? 2 : Number(app !== job.app));
  return jobs.filter(({ id }) => id !== job.id).sort((first, second) => getRank(first) - getRank(second));
}

/**
 * @param {Job} job
 * @param {string} href
 * @param {boolean} isSelected
 */
function renderChoice(job, href, isSelected) {
  return h("a", { href, "aria-current": isSelected && "true" },
    h("span.chips", h("span.name", job.recipe), h("span.mono.quiet", job.id), job.ref && h("span.chip", job.ref)),
    quiet(when(job.created_at)),
    h("small", job.app && `${job.app} on `, job.on ?? "named hosts"));
}
