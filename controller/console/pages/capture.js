// The form that starts a capture. The controller checks every value, so nothing is checked twice here.

import { get, may, Refusal } from "../api.js";
import { fill, h } from "../dom.js";
import { badge, button, card, empty, field, heading, input, link, notice, select, sendingForm } from "../parts.js";
import { reviewPlan } from "../plan.js";
import { count, sentence } from "../words.js";
import { byName, sampleApps } from "./apps.js";

const USUAL_RECIPES = { dotnet: "dotnet-cpu", java: "jfr", python: "py-spy", go: "pprof" };
export const PARAM = "set.";
export const MORE_OPTIONS = ["snapshot_every", "stop_timeout", "together", "start_within", "sample", "restart_at_once", "run_as"];

export async function capturePage({ query, signal }) {
  if (!may("operator")) throw new Refusal(403, "starting a capture needs the role operator; ask an admin for another token");
  const recipeList = h("div.recipes", { role: "radiogroup", "aria-label": "Recipe" });
  const [params, appNames, reach] = [h("div.stack"), h("datalist", { id: "app-names" }), h("span")];
  const app = input("app", query.app, { list: "app-names" });
  const hostHint = query.alert ? "The alert's host" : "role=web, name=web-* or all";
  const on = input("on", query.on, { placeholder: hostHint, required: !query.alert, autofocus: !query.on && !query.alert, onchange: () => load() });
  let recipe;

  const choose = (chosen, given = {}) => {
    const isNew = chosen.digest !== recipe?.digest || chosen.name !== recipe?.name;
    recipe = chosen;
    app.required = recipe.app === "required";
    app.placeholder = app.required ? "Name, glob or PID" : "Entire host";
    if (isNew) fill(params, paramFields(recipe, given));
  };
  const load = async (given) => {
    const selector = on.value.trim();
    const known = await get("/fleet/recipes", { on: selector }, signal).catch((error) => error);
    if (selector !== on.value.trim()) return;
    if (known instanceof Error) return fill(reach, h("span.wrong", sentence(known.message)));
    const hosts = Math.max(0, ...known.map((each) => each.hosts));
    fill(reach, selector ? `Matches ${count(hosts, "host")}.` : "A host label selector.");
    const wanted = [recipe?.name, query.recipe, USUAL_RECIPES[query.runtime], "process"];
    const first = wanted.map((name) => known.find((each) => each.name === name)).find(Boolean) ?? known[0];
    fill(recipeList, first ? known.map((each) => recipeChoice(each, each === first, hosts, choose)) : empty("No recipes", "No host has reported its recipes yet."));
    if (first) choose(first, given);
    // They are only suggestions, and the plan reports any trouble.
    const suggest = ({ answers }) => fill(appNames, byName(answers).slice(0, 200).map(([each]) => h("option", { value: each.name })));
    if (selector) sampleApps(selector, null, signal).then(suggest, () => {});
  };
  await load(query);

  const sections = [
    query.alert && notice("plain", "The job and its files will be attached to ", link(`/alerts/${encodeURIComponent(query.alert)}`, "the alert"), "."),
    card("Target", h("div.fields.padded", field("Hosts", on, reach), field("App or pool", app), appNames)),
    card("Recipe", h("div.padded.stack", recipeList, params)),
    card("Job options", h("div.padded.stack", timing(query), moreOptions(query))),
  ];
  const send = (values, form) => {
    if (!recipe) throw new Refusal(400, "select hosts that have a recipe");
    return reviewPlan(requestOf(values, form, recipe, query.alert));
  };
  return h("div.narrow.stack",
    heading("New capture", "Nothing runs until you confirm the plan."),
    sendingForm("stack", sections, h("button.button.primary", "Review the plan"), send));
}

function recipeChoice(recipe, checked, hosts, choose) {
  return h("label.recipe",
    h("input", { type: "radio", name: "recipe", value: recipe.name, checked, onchange: () => choose(recipe) }),
    h("span.chips", h("strong", recipe.name), recipe.suspends_apm && badge("off", "APM off"), recipe.restarts_app && badge("off", "restarts"), recipe.pauses_app && badge("off", "pauses")),
    h("small", recipe.description, recipe.hosts < hosts && ` (on ${count(recipe.hosts, "host")})`));
}

const textOf = (value) => String(value ?? "");

function paramFields(recipe, given) {
  const specs = Object.entries(recipe.params);
  const fields = h("div.fields");
  const draw = (values) => fill(fields, specs.map(([name, spec]) => paramField(name, spec, values[PARAM + name] ?? textOf(spec.default))));
  draw(given);
  return [
    recipe.caveat && notice("warn", sentence(recipe.caveat)),
    specs.length > 0 && [h("div.subheading", h("h3", `Parameters of ${recipe.name}`), button("Reset to defaults", () => draw({}), "small")), fields],
  ];
}

/** With `blankText`, an optional parameter may be blank, and then shows that text. */
export function paramField(name, spec, value, blankText) {
  const required = spec.default === null;
  const choices = { boolean: ["true", "false"], choice: spec.choices }[spec.type];
  const control = choices
    ? select(PARAM + name, value, [...(required || blankText ? [""] : []), ...choices].map((choice) => [choice, choice || (!required && blankText)]), { required })
    : input(PARAM + name, value, { required, placeholder: !required && blankText });
  const limits = [
    spec.min !== null && `At least ${spec.min}.`,
    spec.max !== null && `At most ${spec.max}.`,
    spec.type === "list" && `Separate with commas${spec.choices.length ? `: ${spec.choices.join(", ")}` : ""}.`,
  ];
  return field(name, control, sentence([spec.description, ...limits].filter(Boolean).join(" ")));
}

function timing(query) {
  return h("div.fields",
    field("Record for", input("for", query.for, { placeholder: "30s" }), "The job ends automatically. You can extend or stop it."),
    field("Ticket", input("ref", query.ref), "Searchable reference, such as INC-42."),
    field("Reason", input("reason", query.reason), "For the audit log."));
}

function moreOptions(query) {
  const whole = { type: "number", min: 1 };
  return h("details", { open: MORE_OPTIONS.some((name) => query[name]) }, h("summary", "More options"), h("div.fields",
    field("Snapshot interval", input("snapshot_every", query.snapshot_every, { placeholder: "None" })),
    field("Stop timeout", input("stop_timeout", query.stop_timeout, { placeholder: "Recipe default" })),
    field("Start", select("together", query.together, [["", "As each host is ready"], ["true", "Simultaneously on all hosts"]])),
    field("Start timeout", input("start_within", query.start_within, { placeholder: "30s" })),
    field("Host sample size", input("sample", query.sample, { ...whole, placeholder: "All" })),
    field("Max concurrent restarts or pauses", input("restart_at_once", query.restart_at_once, { ...whole, placeholder: "25% of hosts" })),
    field("Run as", input("run_as", query.run_as, { placeholder: "The worker's account" }))));
}

function requestOf(values, form, recipe, alert) {
  const { together, sample, restart_at_once, ...rest } = values;
  // A value that was left alone is not sent, so that each host's own default applies.
  const params = Object.entries(recipe.params)
    .map(([name, spec]) => [name, form.elements[PARAM + name].value, textOf(spec.default)])
    .filter(([, value, usual]) => value !== usual);
  return {
    ...Object.fromEntries(Object.entries(rest).filter(([name]) => !name.startsWith(PARAM))),
    params: Object.fromEntries(params),
    together: Boolean(together),
    sample: sample && Number(sample),
    restart_at_once: restart_at_once && Number(restart_at_once),
    alert,
  };
}
