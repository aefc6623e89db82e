// @ts-check
// Starts a job of the recipe `diagnose` with one click. The job's page then opens on its findings.

import { mayRun, post, unless } from "./api.js";
import { go } from "./dom.js";
import { button, toast } from "./parts.js";
import { reviewPlan } from "./plan.js";

/** @typedef {{ on?: string, app?: string, alert?: string }} Target */

const RECIPE = "diagnose";
const DURATION = "15s";
const CONSENT_REQUIRED = 428;

let isSubmitting = false;

/**
 * Returns false if the token may not run the recipe.
 * @param {Target} target
 */
export function renderDiagnoseButton(target, text = "Diagnose", kind = "small") {
  return mayRun(RECIPE) && button(text, () => startDiagnosis(target), kind);
}

/**
 * Shows the plan first if `target` is the entire fleet, or if a host's recipe requires consent.
 * @param {Target} target
 */
async function startDiagnosis(target) {
  if (isSubmitting) return;
  isSubmitting = true;
  const request = { recipe: RECIPE, for: DURATION, ...target };
  try {
    const isEntireFleet = target.on === "all" && !target.app;
    const job = isEntireFleet ? null : await submitWithoutConsent(request);
    if (job) go(`/jobs/${job.id}`);
    else await reviewPlan(request);
  } catch (error) {
    toast(/** @type {Error} */ (error).message, "bad");
  } finally {
    isSubmitting = false;
  }
}

/**
 * @param {object} request
 * @returns {Promise<{ id: string } | null>} Null if the job requires consent.
 */
function submitWithoutConsent(request) {
  return post("/jobs", request, crypto.randomUUID()).catch(unless(CONSENT_REQUIRED));
}
