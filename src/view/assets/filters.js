import { covers } from "./chart.js";

/** @typedef {import("./common.js").Call & {id: number, category: number, slow: boolean}} Kept */
/** @typedef {{only: string, search: string, span: import("./chart.js").Span | null}} Filters */

/** @type {Record<string, string | undefined>} */
export const SORTS = {
  all: "call",
  failed: "failed call",
  failed_open: "failed-open call",
  denied: "denied call",
  slow: "slow call",
};

/**
 * Filters live in the address, so that they survive a reload and can be passed on.
 * @returns {Filters}
 */
export function readFilters() {
  const saved = new URLSearchParams(location.hash.slice(1));
  const [only, first, last] = [saved.get("only") ?? "", Number(saved.get("from")), Number(saved.get("to"))];
  const span = first < last ? { first, last } : null;
  return { only: Object.hasOwn(SORTS, only) ? only : "all", search: saved.get("search") ?? "", span };
}

/** @param {Filters} filters */
export function saveFilters({ only, search, span }) {
  const fields = Object.entries({ only: only !== "all" && only, search, from: span?.first, to: span?.last });
  const saved = new URLSearchParams(fields.flatMap(([name, value]) => (value ? [[name, String(value)]] : [])));
  history.replaceState(null, "", saved.size > 0 ? `#${saved}` : location.pathname);
}

/** @type {(value: unknown) => string[]} */
function textsIn(value) {
  if (typeof value === "string") return [value];
  return value && typeof value === "object" ? Object.values(value).flatMap(textsIn) : [];
}

/** @type {WeakMap<HTMLElement, string>} */
const searched = new WeakMap();

/**
 * All that the row shows, and the record's own text. Our advice is left out, since it would match too much.
 * @param {Kept} call
 * @param {HTMLElement} row
 */
function searchText(call, row) {
  let text = searched.get(row);
  if (text === undefined) {
    const cells = Array.from(row.children, (cell) => cell.textContent);
    text = [...cells, ...textsIn({ ...call, meaning: null, next: null })].join(" ").toLowerCase();
    searched.set(row, text);
  }
  return text;
}

/**
 * The calls of the chosen sort and time.
 * @param {Kept[]} calls
 * @param {Filters} filters
 */
export function inScope(calls, { only, span }) {
  /** @param {Kept} call */
  const isOfSort = (call) => ["all", call.outcome, call.effect, call.slow && "slow"].includes(only);
  return calls.filter((call) => isOfSort(call) && (!span || covers(span, Date.parse(call.time))));
}

/**
 * @param {Kept[]} calls
 * @param {string} search
 * @param {(call: Kept) => HTMLElement} rowOf
 */
export function found(calls, search, rowOf) {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  return calls.filter((call) => words.every((word) => searchText(call, rowOf(call)).includes(word)));
}
