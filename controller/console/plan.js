// Shows what a job would do, and starts it once that is confirmed.

import { post } from "./api.js";
import { go, h } from "./dom.js";
import { ask, facts, notice } from "./parts.js";
import { count, millis, sentence, someOf, span } from "./words.js";

const target = ({ host, app }) => (app ? `${app} on ${host}` : host);

export async function reviewPlan(request) {
  const plan = await post("/jobs/plan", request);
  const consent = plan.suspends_apm || plan.restarts_app || plan.pauses_app;
  // Only the hosts that were shown, even if more match by the time of the click.
  const agreed = { ...request, hosts: [...new Set(plan.captures.map((each) => each.host))], consent };
  ask({
    title: "Review the plan",
    body: describe(plan),
    confirm: plan.suspends_apm ? "Disable APM and start" : plan.restarts_app ? "Restart apps and start" : plan.pauses_app ? "Pause apps and start" : "Start",
    kind: consent ? "caution" : "primary",
    send: async (_, key) => go(`/jobs/${(await post("/jobs", agreed, key)).id}`),
  });
}

function describe(plan) {
  const runs = plan.captures.filter((each) => !each.error);
  const failures = Map.groupBy(plan.captures.filter((each) => each.error), (each) => each.error.replaceAll(each.host, "the host"));
  const bystanders = runs.flatMap((each) => each.also_loses_apm).map((app) => (app === "*" ? "every app on these hosts" : app));
  const restarts = runs.filter((each) => each.restarts_app);
  const pauses = runs.filter((each) => each.pauses_app);
  return [
    facts([
      ["Recipe", plan.recipe],
      ["Duration", plan.for !== "0s" && plan.for],
      ["Overhead", plan.recipe !== "apm-restore" && plan.overhead],
      [count(runs.length, "capture"), someOf(runs.map(target))],
    ]),
    plan.suspends_apm && notice("warn",
      h("strong", `APM is disabled on each host for about ${plan.for}. `),
      `Worst case before the restore starts: ${span(millis(plan.apm_off_at_most))}, even if the tool hangs or the network fails.`,
      bystanders.length > 0 && ` APM is disabled for ${someOf(bystanders)}.`),
    restarts.length > 0 && notice("warn",
      h("strong", `Apps restart${plan.restart_at_once ? `, ${count(plan.restart_at_once, "host")} at a time` : ""}: `),
      someOf(restarts.map(target))),
    pauses.length > 0 && notice("warn",
      h("strong", `Apps pause, ${count(plan.restart_at_once, "host")} at a time: `),
      `${someOf(pauses.map(target))}. A paused app serves no requests. The pause grows with its heap.`),
    !plan.suspends_apm && !plan.restarts_app && !plan.pauses_app && plan.recipe !== "apm-restore" && notice("good", "APM is not changed, and no app restarts."),
    [...failures].slice(0, 10).map(([cause, failing]) => notice("bad", h("strong", `Will fail on ${someOf(failing.map(target))}. `), sentence(cause))),
    plan.warnings.slice(0, 10).map((warning) => notice("plain", sentence(warning))),
  ];
}
