import { get, may, repeat } from "../api.js";
import { renderDiagnoseButton } from "../diagnose.js";
import { h, update } from "../dom.js";
import { badge, captureLink, card, empty, facts, FILE_COLUMNS, filters, heading, jobLink, labelChips, outsideLink, pager, quiet, select, table } from "../parts.js";
import { count, number, sentence, when } from "../words.js";
import { workItemPanel } from "../work-item.js";
import { jobTable } from "./jobs.js";

const PAGE = 50;
const MOST_FILES = 200;

const labelsOf = ({ labels: { alertname, ...rest } }) => labelChips(rest);

export async function alertsPage({ query, signal }) {
  const list = h("div");
  const columns = [
    ["Alert", (alert) => [h("a.name", { href: `/alerts/${alert.id}` }, alert.name), alert.annotations.summary && h("p.quiet", alert.annotations.summary)]],
    ["State", (alert) => badge(alert.state)],
    ["Labels", labelsOf],
    ["Jobs", (alert) => h("span.chips", alert.jobs.length > 0 && count(alert.jobs.length, "job"), alert.work_item && badge(alert.work_item.state, "issue")), "tight"],
    ["Started", (alert) => quiet(when(alert.started_at)), "tight"],
  ];
  const load = async () => {
    const alerts = await get("/alerts", { ...query, limit: PAGE }, signal);
    update(list, alerts.length
      ? [table(columns, alerts), pager(query, "before", alerts.length === PAGE && alerts.at(-1).id)]
      : empty(query.firing ? "No firing alerts" : "No alerts found", "Configure an Alertmanager webhook for ", h("code", "/api/v1/hooks/alertmanager"), ". Triggers can then start captures automatically."));
  };
  await load();
  repeat(signal, 5000, load);
  return [heading("Alerts"), card(null, filters(select("firing", query.firing, [["", "All alerts"], ["true", "Firing"]], { "aria-label": "Alert filter" })), list)];
}

export async function alertPage({ signal }, reference) {
  const path = `/alerts/${reference}`;
  const [top, evidence, side] = [h("div"), h("div.stack"), h("div")];
  const load = async () => {
    const [alert, files] = await Promise.all([get(path, {}, signal), may("operator") && get(`${path}/files`, {}, signal)]);
    update(top, heading([alert.name, badge(alert.state)], alert.annotations.summary, captureLink({ alert: alert.id }, "Capture for this alert", "plain"), renderDiagnoseButton({ alert: alert.id }, "Diagnose", "plain")));
    update(evidence, firings(alert), card("Jobs", alert.jobs.length ? jobTable(alert.jobs) : empty("No job is attached")), files && attachments(files));
    update(side, details(alert));
  };
  await load();
  repeat(signal, 3000, load);
  return [top, h("div.split", evidence, h("aside.stack", workItemPanel(path, signal), side))];
}

function firings(alert) {
  return alert.firings.length > 0 && card("Triggers", table([
    ["Trigger", (firing) => h("span.name", firing.trigger)],
    ["State", (firing) => badge(firing.state)],
    ["Result", (firing) => (firing.job ? jobLink(firing.job) : sentence(firing.why ?? ""))],
  ], alert.firings));
}

function attachments(files) {
  return card("Attachments",
    files.length ? table(FILE_COLUMNS, files.slice(0, MOST_FILES)) : empty("No files yet", "Artifacts of the alert's jobs appear here."),
    files.length > MOST_FILES && h("p.foot", `Showing the first ${MOST_FILES} of ${number(files.length)}. Open a job to list all of its files.`));
}

function details(alert) {
  const { summary, ...annotations } = alert.annotations;
  return card("Details", h("div.padded.stack", labelsOf(alert), facts([
    ["Started", when(alert.started_at)],
    ["Resolved", alert.resolved_at && when(alert.resolved_at)],
    ["Last received", [when(alert.last_heard_at), ` (${count(alert.count, "time")})`]],
    ["Sent by", alert.by],
    ["Source", outsideLink(alert.link, alert.source)],
  ]), Object.entries(annotations).map(([name, text]) => h("div", quiet(name), h("p.lines", text)))));
}
