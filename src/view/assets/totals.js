import { byId, count, counted, el, took } from "./common.js";

/**
 * @typedef {object} Totals
 * @property {number} calls
 * @property {number} failed_open
 * @property {number} [requests] Only an audit log has it.
 * @property {Record<string, number>} [notes]
 * @property {number} admitted_unchecked
 * @property {number} unknown_effect
 * @property {Record<string, number | undefined>} outcomes
 * @property {Record<"p50" | "p90" | "p99" | "p999" | "max", number | null>} latency_ms
 */

/**
 * @param {string} label
 * @param {string} value
 * @param {string} [tone]
 * @param {string} [remark]
 */
function tile(label, value, tone, remark) {
  const shape = tone && value !== "0" ? `div.${tone}` : "div";
  return el(shape, el("dt", label), el("dd", value), remark && el("dd.remark", remark));
}

/** @param {Totals} totals */
function uncheckedTile({ admitted_unchecked: known, unknown_effect: unknown, failed_open, notes }) {
  const label = "Admitted unchecked";
  if (unknown && known) return tile(label, `≥ ${count(known)}`, "failed", `up to ${count(unknown)} more`);
  if (unknown) return tile(label, "unknown", "denied", `up to ${count(unknown)}`);
  const unstored = failed_open - known;
  const what = notes?.refused_later ? `${count(unstored)} not stored` : counted(unstored, "dry run");
  return tile(label, count(known), "failed", unstored ? `besides ${what}` : "");
}

/**
 * Only all is 100%.
 * @param {number} share
 */
function percent(share) {
  return `${share > 0.99 ? Math.floor(share * 10_000 + 1e-6) / 100 : Number((share * 100).toPrecision(3))}%`;
}

/** @param {Totals} totals */
export function showTotals(totals) {
  const { calls, outcomes, latency_ms } = totals;
  // An audit log does not show every call, so it gives no share.
  const failedShare =
    outcomes.failed && totals.requests === undefined ? `${percent(outcomes.failed / calls)} of calls` : "";
  byId("totals").replaceChildren(
    tile("Calls", count(calls)),
    tile("Denied", count(outcomes.denied), "denied"),
    tile("Failed", count(outcomes.failed), "failed", failedShare),
    uncheckedTile(totals),
    tile("p50", took(latency_ms.p50)),
    tile("p99", took(latency_ms.p99)),
    tile("Slowest", took(latency_ms.max)),
  );
}
