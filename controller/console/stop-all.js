// @ts-check
// Stops every job in the token's scope, and reports each job that may still be running.

import { isScoped, may, post } from "./api.js";
import { h } from "./dom.js";
import { ask, button, notice, showDialog, toast } from "./parts.js";
import { count, sentence, someOf } from "./words.js";

/**
 * @typedef {object} StopAllResult
 * @property {string[]} stopped
 * @property {{ captures: { host: string }[], unresponsive_hosts: string[] }} orphans
 * @property {{ job: string, host: string }[]} unconfirmed
 * @property {string[]} errors
 */

/** Returns false if the token may not stop jobs. */
export function renderStopAllButton() {
  return may("operator") && button("Stop all jobs", confirmStopAll, "danger");
}

function confirmStopAll() {
  const scope = isScoped() ? "in your token's scope" : "of every user";
  ask({
    title: "Stop all jobs?",
    body: [
      h("p", `This stops the jobs ${scope}. Each host uploads the data collected so far, and restores APM.`),
      h("p.quiet", "The jobs of flight recorders stop too. To restart a recorder at once, edit and save it."),
    ],
    confirm: "Stop all jobs",
    kind: "danger",
    send: () => post("/jobs/stop-all"),
    onSuccess: showResult,
  });
}

/** @param {StopAllResult} result */
function showResult({ stopped, orphans, unconfirmed, errors }) {
  const summary = `Stopping ${count(stopped.length, "job")}.`;
  const orphanHosts = someOf(orphans.captures.map((capture) => capture.host));
  const uncheckedHosts = someOf(orphans.unresponsive_hosts);
  const notices = [
    ...errors.map((error) => notice("bad", sentence(error))),
    ...unconfirmed.map(({ job, host }) =>
      notice("bad", `Job ${job} has APM off on ${host}, which did not confirm the stop. `,
        sentence("run `fleetcap worker recover --all` there."))),
    uncheckedHosts && notice("warn", `Cannot check ${uncheckedHosts} for jobs that the database does not have.`),
    orphanHosts && notice("plain", `Stopping captures on ${orphanHosts} directly, without the database.`),
  ].filter(Boolean);
  if (notices.length) showDialog(summary, notices);
  else toast(summary);
}
