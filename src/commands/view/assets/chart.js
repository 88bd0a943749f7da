import { byId, took } from "./common.js";

/** @typedef {{at: number, ms: number, budget: number | null, tone: string, label: string, chosen?: boolean, open?: () => void}} Point */

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {(Node | string)[]} children
 */
function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  node.append(...children);
  return node;
}

/**
 * Latency over time. The scale is logarithmic, since a timeout is often 1,000 times the median.
 * @param {Point[]} points
 */
export function drawChart(points) {
  const chart = byId("chart");
  const [left, right, top, bottom] = [56, chart.clientWidth - 12, 14, chart.clientHeight - 24];
  if (points.length === 0) return chart.replaceChildren();
  const budgets = [...new Set(points.flatMap((point) => point.budget || []))].sort((a, b) => a - b).slice(0, 3);
  const times = points.map((point) => point.at);
  const end = Math.max(...times);
  const start = Math.min(...times, end - 5000);
  const values = points.map((point) => Math.min(Math.max(point.ms, 0.1), 1e7));
  const low = Math.floor(Math.log10(Math.min(...values)));
  const high = Math.max(Math.log10(Math.max(...values, ...budgets)) + 0.25, low + 1);
  /** @param {number} at */
  const x = (at) => left + 8 + ((at - start) / (end - start)) * (right - left - 16);
  /** @param {number} ms */
  const y = (ms) => bottom - ((Math.log10(ms) - low) / (high - low)) * (bottom - top);
  /** @type {(ms: number, style: string) => Element} */
  const rule = (ms, style) => shape("line", { x1: left, x2: right, y1: y(ms), y2: y(ms), class: style });

  const parts = [];
  for (let power = low; power <= high; power++) {
    const ms = 10 ** power;
    parts.push(rule(ms, "grid"), shape("text", { x: left - 8, y: y(ms) + 4, "text-anchor": "end" }, took(ms)));
  }
  const ticks = right > 700 ? 5 : 2;
  for (let tick = 0; tick <= ticks; tick++) {
    const at = start + ((end - start) * tick) / ticks;
    const time = new Date(at).toISOString();
    const label = end - start > 864e5 ? time.slice(5, 16).replace("T", " ") : time.slice(11, 19);
    const anchor = tick === 0 ? "start" : tick === ticks ? "end" : "middle";
    parts.push(shape("text", { x: x(at), y: bottom + 18, "text-anchor": anchor }, label));
  }
  for (const ms of budgets) {
    parts.push(rule(ms, "limit"), shape("text", { x: left + 4, y: y(ms) - 7, class: "limit" }, `timeout ${took(ms)}`));
  }
  points.forEach((point, index) => {
    const r = point.chosen ? 6 : point.tone === "failed" ? 3.5 : 2.5;
    const style = point.chosen ? `${point.tone} chosen` : point.tone;
    const dot = shape("circle", { cx: x(point.at), cy: y(values[index]), r, class: style });
    dot.append(shape("title", {}, `${point.label}: ${took(point.ms)}`));
    if (point.open) dot.addEventListener("pointerdown", point.open);
    parts.push(dot);
  });
  chart.replaceChildren(shape("svg", { role: "img", "aria-label": "Latency over time" }, ...parts));
}
