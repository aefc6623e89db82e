// Where APM is off, why, and until when.

import { mayRun } from "./api.js";
import { h } from "./dom.js";
import { badge, button, hostLink, jobLink, quiet, table, toast } from "./parts.js";
import { reviewPlan } from "./plan.js";
import { clock, someOf, when } from "./words.js";

const isOverdue = (apm) => apm.obligations.some((owed) => owed.overdue);

export function apmBadge(apm) {
  if (isOverdue(apm)) return badge("overdue", `${apm.state}, overdue`);
  return apm.state === "not configured" ? quiet("no switch") : badge(apm.state);
}

function why(apm) {
  const notOn = apm.switches.filter((each) => each.state !== "on");
  const jobs = [...new Set([...apm.obligations, ...notOn].map((each) => each.job).filter(Boolean))];
  const apps = notOn.map((each) => each.app).filter(Boolean);
  const reasons = [
    ...jobs.map((job) => ["Job ", jobLink(job), isOverdue(apm) ? " has not confirmed the APM restore" : " disabled APM"]),
    apm.hold && `Held off on the host: ${apm.hold}`,
    !apm.online && "The host is offline, so it cannot be probed",
    ...notOn.map((each) => each.detail),
  ].filter(Boolean);
  if (!reasons.length) reasons.push(apm.state === "off" ? "Disabled outside fleetcap" : "No probe result");
  return [reasons.map((reason) => h("div", reason)), apps.length > 0 && quiet(`For ${someOf(apps)}`)];
}

function until(apm) {
  const due = apm.obligations.map((owed) => owed.due).filter(Boolean).sort().at(-1);
  if (due) return [isOverdue(apm) ? "Restore deadline was " : "Restore deadline ", clock(due), " ", quiet("(", when(due, "due"), ")")];
  if (apm.obligations.length) return "The job ends";
  if (apm.hold) return "The hold is released";
  return apm.state === "off" ? "APM is enabled manually" : "A probe succeeds";
}

function remedy(apm) {
  const isInUse = apm.switches.some((each) => each.job) || (apm.obligations.length && !isOverdue(apm));
  const restore = () => reviewPlan({ recipe: "apm-restore", hosts: [apm.host], for: "0s" }).catch((error) => toast(error.message, "bad"));
  return mayRun("apm-restore") && apm.online && !apm.hold && !isInUse && button("Restore APM", restore, "small");
}

export function apmTable(hosts) {
  return table([["Host", (apm) => hostLink(apm.host)], ["APM", apmBadge], ["Reason", why], ["Until", until], ["", remedy, "end"]], hosts);
}
