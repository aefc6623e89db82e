// @ts-check
// Caches a function's latest result.

/**
 * Returns a function that calls `compute` only if an argument is not identical to the previous call's.
 * @template {unknown[]} Arguments
 * @template Result
 * @param {(...values: Arguments) => Result} compute
 * @returns {(...values: Arguments) => Result}
 */
export function memoize(compute) {
  /** @type {{ values: Arguments, result: Result } | undefined} */
  let latest;
  return (...values) => {
    const previousValues = latest?.values;
    if (!latest || values.some((value, index) => value !== previousValues?.[index])) latest = { values, result: compute(...values) };
    return latest.result;
  };
}
