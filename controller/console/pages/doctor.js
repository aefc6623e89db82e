// @ts-check
// The checks of `fleetcap doctor` that the controller runs, with the most severe results first.

import { get, isFullAdmin, now } from "../api.js";
import { fill, h } from "../dom.js";
import { badge, button, card, heading, notice, table } from "../parts.js";
import { clock, count, formatCodeSpans } from "../words.js";

/** @typedef {{ check: string, severity: "ok" | "warning" | "problem", message: string }} CheckResult */

const SEVERITY_ORDER = ["problem", "warning", "ok"];

/** @type {[string, (result: CheckResult) => unknown, string?][]} */
const COLUMNS = [
  ["Result", ({ severity }) => badge(severity), "tight"],
  ["Check", ({ check }) => h("span.name", check), "tight"],
  ["Detail", ({ message }) => formatCodeSpans(message)],
];

/** @param {{ signal: AbortSignal }} context */
export function renderDoctorPage({ signal }) {
  const [summary, list] = [h("div", { role: "status" }), h("div")];
  const runChecks = async () => {
    fill(summary, notice("plain", "Running the checks…"));
    const groups = await Promise.all([
      isFullAdmin() ? fetchResults("controller", "/doctor", signal) : [],
      fetchResults("hosts", "/hosts/checks", signal),
    ]);
    const results = groups.flat().sort((first, second) => SEVERITY_ORDER.indexOf(first.severity) - SEVERITY_ORDER.indexOf(second.severity));
    fill(summary, renderSummary(results));
    fill(list, card(null, table(COLUMNS, results),
      !isFullAdmin() && h("p.foot", "The controller's own checks need an unscoped admin token.")));
  };
  runChecks();
  return [heading("Doctor", "Checks the controller, the hosts and their APM.", button("Run again", runChecks)), summary, list];
}

/**
 * Returns a failed request as a problem of `check`, so that the other results are still shown.
 * @param {string} check
 * @param {string} path
 * @param {AbortSignal} signal
 * @returns {Promise<CheckResult[]>}
 */
function fetchResults(check, path, signal) {
  return get(path, {}, signal).catch((error) => [{ check, severity: "problem", message: error.message }]);
}

/** @param {CheckResult[]} results */
function renderSummary(results) {
  const [problemCount, warningCount] = SEVERITY_ORDER.map((severity) => results.filter((result) => result.severity === severity).length);
  return notice(problemCount ? "bad" : warningCount ? "warn" : "good",
    h("strong", `${count(problemCount, "problem")}, ${count(warningCount, "warning")}. `),
    "Checked at ", clock(new Date(now()).toISOString()), ".");
}
