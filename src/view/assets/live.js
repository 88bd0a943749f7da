import { showFailingPod, whenAndWhere } from "./causes.js";
import { Chart, covers, spanText } from "./chart.js";
import { byId, count, counted, el } from "./common.js";
import { SORTS, found, inScope, readFilters, saveFilters } from "./filters.js";
import { CallList } from "./list.js";
import { showStatus } from "./status.js";
import { dateTimesIfApart } from "./time.js";
import { showTotals } from "./totals.js";

/**
 * @typedef {object} Progress
 * @property {number} run
 * @property {number} last
 * @property {number[]} oldest
 * @property {number[]} examples
 * @property {string} now
 * @property {string} since
 * @property {string | null} last_call
 * @property {import("./totals.js").Totals} totals
 * @property {number} slow
 * @property {import("./plot.js").Slice[]} timeline
 * @property {import("./filters.js").Kept[]} calls
 */
/** @typedef {Progress & import("./causes.js").Causes} Update */

const POLL_MS = 500;
const searchBox = /** @type {HTMLInputElement} */ (byId("search"));
const sortButtons = byId("only").querySelectorAll("button");
const link = {
  heard: /** @type {Update | null} */ (null),
  heardAt: 0,
  isPaused: false,
  isBroken: false,
  hasRestarted: false,
};
/** @type {import("./filters.js").Kept[]} The newest comes first. */
let keptCalls = [];
let lastId = 0;
let filters = readFilters();
const list = new CallList();
const chart = new Chart((span) => {
  const [fitting] = setFilters({ span }).toSorted((a, b) => Number(!a.cause) - Number(!b.cause));
  list.choose(fitting ?? null);
});

/**
 * How many calls of the chosen sort and time there were, kept or not. Slices count only outcomes.
 * @param {Update} update
 */
function callsInScope({ totals, slow, timeline }) {
  const { only, span } = filters;
  /** @type {Record<string, number | undefined>} */
  const bySort = { ...totals.outcomes, all: totals.calls, failed_open: totals.failed_open, slow };
  if (!span) return bySort[only] ?? 0;
  const slices = timeline.filter((slice) => covers(span, slice.start_unix_ms));
  const isCounted = slices[0]?.width_ms <= span.last - span.first && !["slow", "failed_open"].includes(only);
  if (!isCounted) return null;
  return slices.reduce((sum, slice) => sum + (only === "all" ? slice.calls : (slice.outcomes[only] ?? 0)), 0);
}

/** Draws what depends on the filters, and returns the calls that fit them. */
function applyFilters() {
  if (!link.heard) return [];
  const scope = inScope(keptCalls, filters);
  const calls = found(scope, filters.search, (call) => list.rowOf(call));
  const [kept, all] = [scope.reduce((sum, call) => sum + (call.repeats ?? 1), 0), callsInScope(link.heard)];
  const sort = SORTS[filters.only] ?? "call";
  const dropped = all === null ? "Older ones may have been dropped." : `${counted(all - kept, "older one")} dropped.`;
  const isWhole = all !== null && all <= kept;
  const scopeText = `${counted(kept, sort)} kept. ${isWhole ? "None dropped." : dropped}`;
  byId("shown").textContent = filters.search.trim() ? `${count(calls.length)} found among ${scopeText}` : scopeText;
  const nothing = isWhole ? "No call fits the filters." : "No call that is still kept fits the filters.";
  byId("empty").textContent = calls.length > 0 ? "" : keptCalls.length > 0 ? nothing : "Waiting for calls…";
  chart.show(link.heard.timeline, filters.span);
  return calls;
}

/** @param {Partial<import("./filters.js").Filters>} change */
function setFilters(change) {
  filters = { ...filters, ...change };
  saveFilters(filters);
  if (searchBox.value !== filters.search) searchBox.value = filters.search;
  for (const button of sortButtons) button.ariaPressed = String(button.value === filters.only);
  byId("slice").hidden = !filters.span;
  byId("slice").textContent = filters.span ? `${spanText(filters.span)} ✕` : "";
  const calls = applyFilters();
  list.replace(calls);
  return calls;
}

/** @param {Update} update */
function showCauses(update) {
  // Redrawing would drop the selection of someone who is copying a name.
  const selection = getSelection();
  const isIn = (/** @type {string} */ id) => byId(id).contains(selection?.anchorNode ?? null);
  if (["why", "failing-pod"].some((id) => isIn(id) && (!selection?.isCollapsed || byId(id).matches(":active")))) return;
  showFailingPod(update);
  const items = update.failures.map((failures) => {
    const title = el("div.title", el("span.badge.failed", failures.cause), el("b", counted(failures.calls, "call")));
    return el("li", title, whenAndWhere(failures, 3));
  });
  byId("causes").replaceChildren(...(items.length > 0 ? items : [el("li.dim", "No call has failed.")]));
}

/** @param {Update} update */
function take(update) {
  if (link.heard && update.run !== link.heard.run) {
    const isPartial = lastId > 0;
    [keptCalls, lastId, link.heard, link.hasRestarted] = [[], 0, null, true];
    list.replace([]);
    list.choose(null);
    // It was asked for with the old run's numbers.
    if (isPartial) return;
  }
  const isRedated = dateTimesIfApart(update.since, update.now);
  const isNews = !link.heard || update.last !== lastId || isRedated;
  [link.heard, link.heardAt, lastId] = [update, Date.now(), update.last];
  if (!isNews) return;
  if (isRedated) list.forgetRows();
  keptCalls = [...update.calls.toReversed(), ...keptCalls].filter(
    (call) => call.id >= update.oldest[call.category] || update.examples.includes(call.id),
  );
  showTotals(update.totals);
  showCauses(update);
  const calls = applyFilters();
  list.update(calls);
  if (!list.chosen) list.choose(calls.find((call) => call.outcome === "failed") ?? null);
}

async function poll() {
  if (!link.isPaused) {
    try {
      const answer = await fetch(`calls?after=${lastId}`, { signal: AbortSignal.timeout(15_000) });
      const update = await answer.json();
      // Another program may have taken the address.
      link.isBroken = !answer.ok || !Array.isArray(update?.oldest);
      if (!link.isPaused && !link.isBroken) take(update);
    } catch {
      link.isBroken = true;
    }
  }
  showStatus(link);
  const needsFirstUpdate = !link.heard && !link.isBroken && !link.isPaused;
  setTimeout(poll, needsFirstUpdate ? 0 : POLL_MS);
}

for (const button of sortButtons) button.addEventListener("click", () => setFilters({ only: button.value }));
searchBox.addEventListener("input", () => setFilters({ search: searchBox.value }));
byId("slice").addEventListener("click", () => setFilters({ span: null }));
addEventListener("hashchange", () => setFilters(readFilters()));
byId("pause").addEventListener("click", () => {
  link.isPaused = !link.isPaused;
  byId("pause").textContent = link.isPaused ? "Resume" : "Pause";
  showStatus(link);
});
setFilters({});
// A frozen process leaves a poll hanging, so the age has a timer of its own.
setInterval(() => showStatus(link), POLL_MS);
void poll();
