/**
 * @typedef {{total_ms: number, budget_ms: number | null} & Record<string, number | null | undefined>} Timing
 * @typedef {object} Call
 * @property {string} time
 * @property {string} trace_id
 * @property {"audit_log"} [source]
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
 * @property {number} [repeats]
 * @property {string[]} notes
 * @property {Record<"uid" | "operation" | "kind" | "subresource" | "namespace" | "name" | "user", string | null>
 *   & {dry_run: boolean | null}} request
 * @property {{message: string | null, warnings: string[], patch: {op: string, path: string}[]}} response
 * @property {{outcome: string, late_ms: number}} [late_answer]
 * @property {{caller: string | null, upstream: string | null, reused: boolean | null}} connection
 * @property {Timing} timing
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

/** @type {(number: number, noun: string) => string} */
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {Record<"kind" | "subresource" | "namespace" | "name", string | null>} object */
export function subject({ kind, subresource, namespace, name }) {
  const paths = [
    [kind, subresource],
    [namespace, name],
  ].map((parts) => parts.filter(Boolean).join("/"));
  return paths.filter(Boolean).join(" ") || "–";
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

/**
 * Leaves out what has no value.
 * @param {Record<string, string | number | false | null | undefined>} facts
 */
export function factList(facts) {
  const entries = Object.entries(facts).filter(([, value]) => value);
  return el("dl.facts", ...entries.flatMap(([name, value]) => [el("dt", name), el("dd", String(value))]));
}
