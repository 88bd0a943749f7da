import { drawChart } from "./chart.js";
import { bar, byId, callHead, callRow, count, el, prose, showTotals, subject, took } from "./common.js";
import { showCall } from "./detail.js";

/** @typedef {import("./common.js").Totals & {name: string}} Group */
/**
 * @typedef {object} Lists
 * @property {string | null} from
 * @property {string | null} to
 * @property {string[]} caveats
 * @property {Record<string, number>} notes
 * @property {Group[]} webhooks
 * @property {Group[]} kinds
 * @property {{cause: string, calls: number, meaning: string, example: string | null, next: string}[]} failures
 * @property {(import("./common.js").Call["request"] & {webhook: string | null, cause: string | null, calls: number})[]} unchecked
 * @property {{user: string, calls: number}[]} senders
 * @property {import("./common.js").Call[]} slowest
 * @property {{start_unix_ms: number, calls: number, failed: number, mean_ms: number, max_ms: number, budget_ms: number | null}[]} timeline
 */

/** @type {import("./common.js").Totals & Lists} */
const report = JSON.parse(byId("data").textContent ?? "");

/**
 * @param {string} title
 * @param {string[]} columns A leading `#` marks a column of numbers.
 * @param {import("./common.js").Child[][]} rows
 * @param {string} [place]
 */
function section(title, columns, rows, place = "sections") {
  if (rows.length === 0) return;
  /** @type {(tag: string, cells: import("./common.js").Child[]) => HTMLElement} */
  const line = (tag, cells) =>
    el("tr", ...cells.map((cell, at) => el(columns[at][0] === "#" ? `${tag}.number` : tag, cell)));
  const head = el(
    "thead",
    line(
      "th",
      columns.map((column) => column.replace("#", "")),
    ),
  );
  const table = el("table", head, el("tbody", ...rows.map((cells) => line("td", cells))));
  byId(place).append(el("section.card", el("h2", title), el("div.scroll", table)));
}

/** @type {(title: string, column: string, groups: Group[]) => void} */
const percentiles = (title, column, groups) =>
  section(
    title,
    [column, "#Calls", "#Denied", "#Failed", "#p50", "#p90", "#p99", "#p99.9", "#Max"],
    groups.map(({ name, calls, outcomes, latency_ms: ms }) => [
      name,
      count(calls),
      count(outcomes.denied),
      el(outcomes.failed ? "b.open" : "span", count(outcomes.failed)),
      ...[ms.p50, ms.p90, ms.p99, ms.p999, ms.max].map(took),
    ]),
  );

function plot() {
  drawChart(
    report.timeline.flatMap(({ start_unix_ms: at, budget_ms: budget, calls, failed, mean_ms, max_ms }) => [
      { at, budget, ms: mean_ms, tone: "patched", label: `mean of ${count(calls)}` },
      {
        at,
        budget,
        ms: max_ms,
        tone: failed ? "failed" : "forwarded",
        label: `slowest of ${count(calls)}, ${count(failed)} failed`,
      },
    ]),
  );
}

const span = [report.from, report.to].map((time) => time?.slice(0, 19).replace("T", " "));
byId("span").textContent = report.from ? `${span.join(" to ")} UTC` : "";
byId("caveats").append(...report.caveats.map((caveat) => el("li", caveat)));
showTotals(report);
section(
  "Why calls failed",
  ["Cause", "#Calls", "What happened", "Next step"],
  report.failures.map(({ cause, calls, meaning, example, next }) => [
    el("span.badge.failed", cause),
    count(calls),
    el("div", prose("div", meaning), example && el("div.dim.mono", example)),
    prose("div", next),
  ]),
);
section(
  "Admitted unchecked",
  ["Object", "Verb", "User", "Webhook", "Cause", "#Calls"],
  report.unchecked.map((it) => [
    subject(it),
    (it.operation ?? "–") + (it.dry_run ? " (dry run)" : ""),
    it.user,
    it.webhook,
    it.cause,
    count(it.calls),
  ]),
);
percentiles("By webhook", "Webhook", report.webhooks);
percentiles("By kind", "Kind", report.kinds);
section(
  "Who sends the most",
  ["User", "Share", "#Calls"],
  report.senders.map(({ user, calls }) => [user, bar(calls / report.calls, "patched"), count(calls)]),
  "side-by-side",
);
section(
  "Notes",
  ["Note", "#Calls"],
  Object.entries(report.notes).map(([note, calls]) => [note, count(calls)]),
  "side-by-side",
);

const slowest = report.slowest.map((call, chosen) =>
  callRow(call, () => {
    slowest.forEach((row, index) => row.classList.toggle("chosen", index === chosen));
    showCall(call);
  }),
);
byId("head").append(callHead());
byId("calls").append(...slowest);
slowest[0]?.click();
addEventListener("resize", plot);
plot();
