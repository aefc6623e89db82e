// @ts-check
// The actions on all of a job's files: download, exempt from retention, and delete.

import { API, may, post, request } from "./api.js";
import { h } from "./dom.js";
import { ask, button, toast } from "./parts.js";
import { count, size } from "./words.js";

/**
 * @typedef {object} CapturePage
 * @property {{ id: string, kept: boolean }} job
 * @property {number} files
 * @property {number} bytes
 * @property {boolean} is_owner
 */

/** @param {CapturePage} page */
export function renderDownloadLink({ job, files, bytes }, kind = "plain") {
  const title = `A tar archive of ${count(files, "file")}, ${size(bytes)}`;
  return may("operator") && h(`a.button.${kind}`, { href: `${API}/jobs/${job.id}/artifacts`, download: true, title }, "Download all");
}

/**
 * Returns the controls that the token may use on a job that has ended.
 * @param {CapturePage} page
 */
export function renderFileActions(page) {
  const { job, files, is_owner } = page;
  if (!files) return [];
  return [
    renderDownloadLink(page),
    !job.kept && button("Keep the files", () => keepFiles(job.id)),
    job.kept && may("admin") && button("Release the files", () => confirmRelease(job.id)),
    !job.kept && (is_owner || may("admin")) && button("Delete the files", () => confirmDeletion(page), "danger"),
  ];
}

/** @param {string} jobId */
function keepFiles(jobId) {
  post(`/jobs/${jobId}/actions`, { action: "keep", kept: true }).then(
    () => toast("The job's files are exempt from retention."),
    (error) => toast(error.message, "bad"));
}

/** @param {string} jobId */
function confirmRelease(jobId) {
  ask({
    title: "Release the files?",
    body: h("p", "Retention applies to them again. It deletes them at once if they are older than its limit."),
    confirm: "Release the files",
    kind: "danger",
    send: () => post(`/jobs/${jobId}/actions`, { action: "keep", kept: false }),
  });
}

/** @param {CapturePage} page */
function confirmDeletion({ job, files, bytes }) {
  ask({
    title: "Delete the files?",
    body: h("p", `This permanently deletes ${count(files, "file")}, ${size(bytes)}, and with them the report. The job and its logs remain.`),
    confirm: "Delete the files",
    kind: "danger",
    send: () => request("DELETE", `${API}/jobs/${job.id}/artifacts`),
  });
}
