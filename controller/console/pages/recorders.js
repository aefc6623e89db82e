// @ts-check
// The list of flight recorders, with the actions on each.

import { API, get, may, post, repeat, request } from "../api.js";
import { go, h, update, url } from "../dom.js";
import { ask, badge, button, card, empty, field, heading, input, link, quiet, table, toast } from "../parts.js";
import { showRecorderForm } from "../recorder-form.js";
import { count, formatCodeSpans } from "../words.js";

/** @typedef {import("../recorder-form.js").RecorderRule} RecorderRule */
/** @typedef {{ rule: RecorderRule, recording: number, hosts: string[], troubles: string[] }} Recorder */

const REFRESH_INTERVAL_MS = 2000;

/** @param {{ signal: AbortSignal }} context */
export async function renderRecordersPage({ signal }) {
  const list = h("div");
  /** @type {Recorder[]} */
  let recorders = [];
  const loadRecorders = async () => {
    recorders = await get("/recorders", {}, signal);
    update(list, recorders.length ? renderTable(recorders, editRule, loadRecorders) : renderEmptyList());
  };
  const editRule = (/** @type {RecorderRule | null} */ rule) =>
    showRecorderForm(rule, recorders.map((recorder) => recorder.rule.name), loadRecorders).catch((error) => toast(error.message, "bad"));
  await loadRecorders();
  repeat(signal, REFRESH_INTERVAL_MS, loadRecorders);
  return [
    heading("Flight recorders", "Each keeps the last minutes of a recipe on its hosts, to save after an incident.",
      may("operator") && button("New recorder", () => editRule(null))),
    card(null, list),
  ];
}

function renderEmptyList() {
  return empty("No flight recorders", may("operator") ? "Select “New recorder” to create one." : "An operator can create one.");
}

/**
 * @param {Recorder[]} recorders
 * @param {(rule: RecorderRule) => void} editRule
 * @param {() => void} reload
 */
function renderTable(recorders, editRule, reload) {
  /** @type {[string, (recorder: Recorder) => unknown, string?][]} */
  const columns = [
    ["Recorder", ({ rule }) => link(url("/jobs", { search: `recorder:${rule.name}` }), h("span.name", rule.name)), "tight"],
    ["Recipe", ({ rule }) => [rule.recipe, quiet(`, last ${rule.keep ?? "5m"}`)], "tight"],
    ["Target", ({ rule }) => [rule.app && `${rule.app} on `, h("code", rule.on)]],
    ["Status", ({ recording, troubles }) => [
      recording ? badge("recording", `${count(recording, "capture")} recording`) : badge("idle", "not recording"),
      troubles.map((trouble) => h("p.wrong", formatCodeSpans(trouble))),
    ]],
    ["", (recorder) => h("div.actions",
      may("operator") && recorder.hosts.length > 0 && button("Save snapshot", () => askForSnapshot(recorder), "small"),
      may("operator") && [
        button("Edit", () => editRule(recorder.rule), "small"),
        button("Remove", () => confirmRemoval(recorder.rule.name, reload), "small.danger"),
      ]), "end"],
  ];
  return table(columns, recorders);
}

/** @param {Recorder} recorder */
function askForSnapshot({ rule, hosts }) {
  ask({
    title: `Save a snapshot of ${rule.name}`,
    body: [
      h("p", "A new job uploads the buffered data. The recorder keeps running."),
      h("div.fields", field("Hosts", input("on", null, { placeholder: `All (${hosts.length})` })), field("Ticket", input("ref"))),
    ],
    confirm: "Save snapshot",
    send: (/** @type {Record<string, string>} */ values, /** @type {string} */ key) =>
      post("/jobs", { ...values, recipe: "flight-recorder", hosts, params: { recorder: rule.name } }, key),
    onSuccess: (/** @type {{ id: string }} */ job) => go(`/jobs/${job.id}`),
  });
}

/**
 * @param {string} name
 * @param {() => void} onRemoved
 */
function confirmRemoval(name, onRemoved) {
  ask({
    title: `Remove the recorder ${name}?`,
    body: h("p", "Its jobs stop, and its buffered data expires. Saved snapshots remain."),
    confirm: "Remove",
    kind: "danger",
    send: () => request("DELETE", `${API}/recorders/${encodeURIComponent(name)}`),
    onSuccess: onRemoved,
  });
}
