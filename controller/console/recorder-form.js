// @ts-check
// The dialog that creates a flight recorder, or replaces its rule.

import { get, post } from "./api.js";
import { fill, h } from "./dom.js";
import { PARAM, paramField } from "./pages/capture.js";
import { ask, field, input, select } from "./parts.js";

/**
 * @typedef {object} RecorderRule
 * @property {string} name
 * @property {string} recipe
 * @property {string} on
 * @property {string | null} app
 * @property {string | null} keep
 * @property {Record<string, string | number | boolean>} params
 */

/**
 * @typedef {object} Recipe
 * @property {string} name
 * @property {string} description
 * @property {boolean} can_snapshot
 * @property {boolean} suspends_apm
 * @property {boolean} restarts_app
 * @property {boolean} pauses_app
 * @property {Record<string, object>} params
 */

/**
 * @param {RecorderRule | null} rule The rule to edit, or null for a new recorder.
 * @param {string[]} existingNames
 * @param {() => void} onSaved
 */
export async function showRecorderForm(rule, existingNames, onSaved) {
  /** @type {Recipe[]} */
  const knownRecipes = await get("/fleet/recipes");
  const recipes = knownRecipes.filter(isRecordable);
  const recipeNames = new Set([rule?.recipe ?? "", ...recipes.map((recipe) => recipe.name)]);
  const [description, parameters] = [h("span"), h("div.fields")];
  const recipeSelect = select("recipe", rule?.recipe, [...recipeNames].map((name) => [name, name || "Select a recipe"]), { required: true });
  const drawParameters = () => {
    const recipe = recipes.find(({ name }) => name === recipeSelect.value);
    const values = rule && rule.recipe === recipeSelect.value ? rule.params : {};
    fill(description, recipe?.description ?? "It must take snapshots, and leave APM and apps unchanged.");
    // A parameter that no host reports keeps its value.
    const names = new Set([...Object.keys(recipe?.params ?? {}), ...Object.keys(values)]);
    fill(parameters, [...names].map((name) => {
      const [spec, value] = [recipe?.params[name], String(values[name] ?? "")];
      return spec ? paramField(name, spec, value, "Recipe default") : field(name, input(PARAM + name, value));
    }));
  };
  recipeSelect.addEventListener("change", drawParameters);
  drawParameters();

  ask({
    title: rule ? `Edit the recorder ${rule.name}` : "New flight recorder",
    body: [
      h("div.fields",
        !rule && field("Name", input("name", null, { required: true })),
        field("Hosts", input("on", rule?.on, { required: true, placeholder: "role=web or all" })),
        field("App or pool", input("app", rule?.app, { placeholder: "Name or glob" })),
        field("History to keep", input("keep", rule?.keep, { placeholder: "5m" }))),
      field("Recipe", recipeSelect, description),
      parameters,
    ],
    confirm: rule ? "Save" : "Create",
    send: (/** @type {Record<string, string>} */ values) => {
      // The API would replace that recorder.
      if (!rule && existingNames.includes(values.name?.toLowerCase())) {
        throw new Error(`there is already a recorder \`${values.name}\`; edit it, or choose another name`);
      }
      return post("/recorders", buildRule({ ...values, name: rule?.name ?? values.name }));
    },
    onSuccess: onSaved,
  });
}

/** @param {Recipe} recipe */
function isRecordable(recipe) {
  return recipe.can_snapshot && !recipe.suspends_apm && !recipe.restarts_app && !recipe.pauses_app;
}

/**
 * Blank parameters are omitted, so that a recipe's `recorder_default` applies.
 * @param {Record<string, string>} values
 */
function buildRule(values) {
  const { name, recipe, on, app, keep } = values;
  const params = Object.entries(values).filter(([key]) => key.startsWith(PARAM)).map(([key, value]) => [key.slice(PARAM.length), value]);
  return { name, recipe, on, app, keep, params: Object.fromEntries(params) };
}
