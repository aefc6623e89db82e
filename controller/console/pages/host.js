import { get, may, post, repeat } from "../api.js";
import { apmBadge, apmTable } from "../apm.js";
import { renderDiagnoseButton } from "../diagnose.js";
import { fill, h, update, url } from "../dom.js";
import { ask, button, captureLink, card, empty, facts, field, heading, input, labelChips, notice } from "../parts.js";
import { sentence, someOf, when } from "../words.js";
import { appTable } from "./apps.js";
import { hostBadges } from "./fleet.js";
import { jobTable } from "./jobs.js";

export async function hostPage({ signal }, name) {
  const on = `name=${name}`;
  const [top, apps, jobs] = [h("div.stack"), h("div", empty("Querying the host…")), h("div")];
  const load = async () => {
    const [fleet, recent] = await Promise.all([get("/fleet", { on }, signal), get("/jobs", { host: name, limit: 10 }, signal)]);
    update(top, summary(fleet, on, load));
    update(jobs, recent.length ? jobTable(recent) : empty("No jobs found"));
  };
  await load();
  repeat(signal, 5000, load);
  const failed = (why) => fill(apps, empty("Cannot list apps", sentence(why)));
  const listed = ([answer]) => (answer.error && !answer.apps.length ? failed(answer.error) : fill(apps, appTable([answer], on)));
  get("/apps", { on }, signal).then(listed, (error) => failed(error.message));
  return [top, card("Apps and pools", apps), card("Recent jobs", jobs)];
}

function summary({ hosts: [host], apm_not_on }, on, reload) {
  const change = (action, title, explanation, needsReason) => button(title, () => ask({
    title: `${title}: ${host.name}`,
    body: [h("p", explanation), field("Reason", input("reason", null, { required: needsReason }), "For the audit log.")],
    confirm: title,
    send: ({ reason }, key) => post("/hosts/actions", { action, on, reason }, key).then(reload),
  }));
  const actions = may("admin") && [
    host.apm.obligations.some((owed) => owed.overdue)
      && change("clear_obligations", "Clear overdue restore", "This does not change APM. Verify that APM is on first.", true),
    host.draining
      ? change("undrain", "Undrain", "Resumes assigning jobs to this host.")
      : change("drain", "Drain", "Stops assigning new jobs to this host. Running jobs continue."),
  ];
  return [
    heading([host.name, hostBadges(host)], null, actions, host.online && [captureLink({ on }, "Capture on this host", "plain"), renderDiagnoseButton({ on }, "Diagnose this host", "plain")]),
    host.conflict && notice("bad", "Two live workers share this host's identity, so it is unavailable for jobs. On the clone, empty the worker's data directory and enroll it under a new name."),
    apm_not_on.length > 0 && h("section.card.warn", h("h2", host.apm.state === "off" ? "APM is off" : "APM may be off"), apmTable(apm_not_on)),
    h("section.card.padded", facts([
      ["APM", apmBadge(host.apm)],
      ["Per-app switches", someOf(host.apm.switches.filter((each) => each.app).map((each) => `${each.app}: ${each.state}`), 30)],
      ["Labels", Object.keys(host.labels).length && labelChips(host.labels, (on) => url("/", { on }))],
      ["Worker", host.version && `${host.version} on ${host.os}`],
      ["Last seen", !host.online && (host.last_seen ? when(host.last_seen) : "never")],
    ])),
  ];
}
