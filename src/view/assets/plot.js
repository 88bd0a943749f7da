import { count, took } from "./common.js";
import { clock } from "./time.js";

/** @typedef {Record<"p50_ms" | "p99_ms" | "max_ms" | "budget_ms", number | null>} Latency */
/**
 * @typedef {object} Slice
 * @property {number} start_unix_ms
 * @property {number} width_ms
 * @property {number} calls
 * @property {Record<string, number | undefined>} outcomes
 * @property {Record<string, number>} causes
 * @property {(Latency & {name: string})[]} webhooks
 */
/**
 * @typedef {{left: number, right: number, start: number, end: number, x: (at: number) => number, width: number}} Axis
 */

/** From the bottom up, so that failures are on top. */
export const STACKED = ["allowed", "converted", "patched", "forwarded", "denied", "failed"];
const BARS = { top: 8, bottom: 68 };
const LINES = { top: 88, bottom: 172 };
export const PLOT_HEIGHT = 194;
/** One failure among thousands of calls must still show. */
const THINNEST_FAILURE = 2.5;

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {(Node | string)[]} children
 */
export function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  node.append(...children);
  return node;
}

/**
 * @param {Slice[]} slices
 * @param {number} pixels
 * @returns {Axis}
 */
export function timeAxis(slices, pixels) {
  const [left, right, { start_unix_ms, width_ms }] = [52, pixels - 4, slices[slices.length - 1]];
  const end = start_unix_ms + width_ms;
  const start = Math.min(slices[0].start_unix_ms, end - 30 * width_ms);
  const scale = (right - left) / (end - start);
  return { left, right, start, end, x: (at) => left + (at - start) * scale, width: width_ms * scale };
}

/** @type {(axis: Axis, y: number, label: string) => Element[]} */
const gridLine = ({ left, right }, y, label) => [
  shape("line", { x1: left, x2: right, y1: y, y2: y, class: "grid" }),
  shape("text", { x: left - 6, y: y + 4, "text-anchor": "end" }, label),
];

/** @param {Axis} axis */
export function timeLabels({ left, right, start, end, x }) {
  const withMillis = end - start < 10_000;
  const gaps = Math.max(1, Math.min(5, Math.floor((right - left) / (clock(end, withMillis).length * 12))));
  return Array.from({ length: gaps + 1 }, (_, tick) => {
    const at = start + ((end - start) * tick) / gaps;
    const anchor = tick === 0 ? "start" : tick === gaps ? "end" : "middle";
    return shape("text", { x: x(at), y: PLOT_HEIGHT - 4, "text-anchor": anchor }, clock(at, withMillis));
  });
}

/**
 * @param {Slice[]} slices
 * @param {Axis} axis
 */
export function outcomeBars(slices, axis) {
  const most = Math.max(1, ...slices.map((slice) => slice.calls));
  const width = axis.width > 4 ? axis.width - 1 : axis.width;
  const parts = [...gridLine(axis, BARS.top, count(most)), ...gridLine(axis, BARS.bottom, "0")];
  for (const { start_unix_ms, outcomes } of slices) {
    let y = BARS.bottom;
    for (const outcome of STACKED.filter((word) => outcomes[word])) {
      const exact = ((outcomes[outcome] ?? 0) / most) * (BARS.bottom - BARS.top);
      const height = Math.max(exact, outcome === "failed" ? THINNEST_FAILURE : 1);
      y -= height;
      parts.push(shape("rect", { x: axis.x(start_unix_ms), y, width, height, class: `calls ${outcome}` }));
    }
  }
  return parts;
}

/**
 * One webhook against its own timeout. The scale is logarithmic, since a timeout is often 1,000 times the median.
 * @param {Slice[]} slices
 * @param {Axis} axis
 * @param {string} webhook
 */
export function latencyLines(slices, axis, webhook) {
  const points = slices.flatMap(({ start_unix_ms: at, width_ms, webhooks }) =>
    webhooks.filter(({ name }) => name === webhook).map((latency) => ({ at, end: at + width_ms, ...latency })),
  );
  if (points.length === 0) return [];
  /** @param {number | null} ms */
  const power = (ms) => Math.log10(Math.min(Math.max(ms ?? 0, 0.1), 1e7));
  const low = Math.floor(Math.min(...points.map((point) => power(point.p50_ms))));
  const highest = Math.max(...points.flatMap((point) => [power(point.max_ms), power(point.budget_ms)]));
  const high = Math.max(highest + 0.2, low + 1);
  /** @param {number | null} ms */
  const y = (ms) => LINES.bottom - ((power(ms) - low) / (high - low)) * (LINES.bottom - LINES.top);

  const parts = [];
  for (let at = low; at <= high; at += high - low > 6 ? 2 : 1)
    parts.push(...gridLine(axis, y(10 ** at), took(10 ** at)));
  const timed = points.filter((point) => point.budget_ms);
  if (timed.length > 0) {
    // A timeout holds until a call brings another, so there is one line and one label.
    const steps = timed.map((point) => `H${axis.x(point.at)}V${y(point.budget_ms)}`).slice(1);
    const { budget_ms } = timed[timed.length - 1];
    const label = { x: axis.right, y: y(budget_ms) - 6, "text-anchor": "end", class: "limit" };
    parts.push(
      shape("path", { d: `M${axis.left} ${y(timed[0].budget_ms)}${steps.join("")}H${axis.right}`, class: "limit" }),
      shape("text", label, `timeout ${took(budget_ms)}`),
    );
  }
  for (const series of /** @type {const} */ (["max", "p99", "p50"])) {
    // A slice with no call breaks the line, and a lone slice is a dot.
    const moves = points.map((point, index) => {
      const to = `${axis.x(point.at) + axis.width / 2} ${y(point[`${series}_ms`])}`;
      return series !== "max" && points[index - 1]?.end === point.at ? `L${to}` : `M${to}h0`;
    });
    parts.push(shape("path", { d: moves.join(""), class: `series ${series}` }));
  }
  return parts;
}
