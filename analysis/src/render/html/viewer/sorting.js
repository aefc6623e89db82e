// @ts-check
// Sorts only the start of a long list.

/**
 * Returns the first `count` items of a stable sort, usually in linear time.
 * @template T
 * @param {T[]} items @param {number} count @param {(a: T, b: T) => number} compare
 */
export function selectFirst(items, count, compare) {
  const selection = items.slice(0, count).sort(compare);
  for (let index = count; index < items.length; index++) {
    if (compare(items[index], selection[count - 1]) >= 0) continue;
    if (selection.push(items[index]) === 2 * count) selection.sort(compare).length = count;
  }
  return selection.sort(compare).slice(0, count);
}
