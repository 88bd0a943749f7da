/**
 * @typedef {{total_ms: number, budget_ms: number | null} & Record<string, number | null | undefined>} Timing
 * @typedef {object} Call
 * @property {string} time
 * @property {string} trace_id
 * @property {string} outcome
 * @property {string} effect
 * @property {string | null} webhook
 * @property {string | null} path
 * @property {string | null} pod
 * @property {string | null} cause
 * @property {string | null} detail
 * @property {string} [phase]
 * @property {string} [meaning]
 * @property {string} [next]
 * @property {string} [pod_event]
 * @property {string[]} notes
 * @property {Record<"uid" | "operation" | "kind" | "namespace" | "name" | "user", string | null> & {dry_run: boolean | null}} request
 * @property {{message: string | null, warnings: string[], patch: {op: string, path: string}[]}} response
 * @property {{outcome: string, late_ms: number}} [late_answer]
 * @property {{upstream: string | null, reused: boolean | null}} connection
 * @property {Timing} timing
 */
/**
 * @typedef {object} Totals
 * @property {number} calls
 * @property {number} failed_open
 * @property {number} unknown_effect
 * @property {Record<string, number | undefined>} outcomes
 * @property {Record<"p50" | "p90" | "p99" | "p999" | "max", number | null>} latency_ms
 */
/** @typedef {Node | string | null | undefined | false} Child */

/** Control characters and direction marks could make one name look like another. */
const STEERING = /(?![\n\t])[\p{Cc}\p{Bidi_Control}]/gu;

/**
 * The one way that data reaches the page: strings become text, never markup.
 * @param {string} shape A tag and its classes, as in `td.number`.
 * @param {Child[]} children
 */
export function el(shape, ...children) {
  const [tag, ...classes] = shape.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const child of children) {
    if (typeof child === "string") node.append(child.replace(STEERING, (c) => `\\u{${c.charCodeAt(0).toString(16)}}`));
    else if (child) node.append(child);
  }
  return node;
}

/**
 * Our own advice, which puts code in backticks.
 * @param {string} shape
 * @param {string} text
 */
export function prose(shape, text) {
  return el(shape, ...text.split("`").map((part, index) => (index % 2 ? el("code", part) : part)));
}

/** @param {string} id */
export function byId(id) {
  const node = document.getElementById(id);
  if (!node) throw new Error(`the page has no #${id}`);
  return node;
}

/** @param {number | null | undefined} ms */
export function took(ms) {
  if (ms === null || ms === undefined) return "–";
  if (ms < 999.5) return `${Number(ms.toFixed(ms < 1 ? 2 : ms < 10 ? 1 : 0))} ms`;
  return `${Number((ms / 1000).toFixed(2))} s`;
}

/** @param {number | undefined} number */
export function count(number) {
  return (number ?? 0).toLocaleString("en-US");
}

/** @param {{kind: string | null, namespace: string | null, name: string | null}} object */
export function subject({ kind, namespace, name }) {
  return [kind, [namespace, name].filter(Boolean).join("/")].filter(Boolean).join(" ") || "–";
}

/** @param {Call} call */
export function badge(call) {
  return el(`span.badge.${call.outcome}`, call.cause ?? call.outcome);
}

/**
 * @param {number} share From 0 to 1.
 * @param {string} tone
 * @param {number} [offset]
 */
export function bar(share, tone, offset = 0) {
  const fill = el(`i.${tone}`);
  fill.style.left = `min(${offset * 100}%, 100% - 2px)`;
  fill.style.width = `${Math.min(share, 1) * 100}%`;
  return el("span.bar", fill);
}

/** @param {Totals} totals */
export function showTotals({ calls, outcomes, failed_open, unknown_effect, latency_ms }) {
  /** @type {(label: string, value: string, tone?: string) => HTMLElement} */
  const tile = (label, value, tone) =>
    el(tone && value !== "0" ? `div.${tone}` : "div", el("dt", label), el("dd", value));
  const unchecked = unknown_effect === 0 ? count(failed_open) : failed_open ? `≥ ${count(failed_open)}` : "unknown";
  byId("totals").replaceChildren(
    tile("Calls", count(calls)),
    tile("Denied", count(outcomes.denied), "denied"),
    tile("Failed", count(outcomes.failed), "failed"),
    tile("Admitted unchecked", unchecked, failed_open ? "failed" : undefined),
    tile("p50", took(latency_ms.p50)),
    tile("p99", took(latency_ms.p99)),
    tile("Slowest", took(latency_ms.max)),
  );
}

/**
 * A table row that opens a call, by mouse or keyboard.
 * @param {Call} call
 * @param {() => void} open
 */
export function callRow(call, open) {
  const { total_ms, budget_ms } = call.timing;
  const row = el(
    "tr.call",
    el("td.dim.mono", call.time.startsWith("1970") ? "–" : call.time.slice(11, 23)),
    el("td", badge(call), call.effect === "failed_open" && el("span.open", "failed open")),
    el("td.number", took(total_ms)),
    el("td", budget_ms ? bar(total_ms / budget_ms, call.outcome) : null),
    el("td", call.webhook ?? call.path ?? "–"),
    el("td", subject(call.request)),
  );
  row.tabIndex = 0;
  row.addEventListener("click", open);
  row.addEventListener("keydown", (event) => event.key === "Enter" && open());
  return row;
}

export function callHead() {
  const titles = ["Time (UTC)", "Result", "Took", "Of timeout", "Webhook", "Object"];
  return el("tr", ...titles.map((title) => el(title === "Took" ? "th.number" : "th", title)));
}
