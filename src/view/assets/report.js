import { showFailingPod, whenAndWhere } from "./causes.js";
import { Chart, covers, spanText } from "./chart.js";
import { bar, byId, count, counted, el, prose, subject, took } from "./common.js";
import { CallList } from "./list.js";
import { dateTimesIfApart, during } from "./time.js";
import { showTotals } from "./totals.js";

/** @typedef {import("./totals.js").Totals & {name: string}} Group */
/**
 * @typedef {object} Lists
 * @property {string | null} from
 * @property {string | null} to
 * @property {string[]} caveats
 * @property {Record<string, number>} notes
 * @property {Group[]} webhooks
 * @property {Group[]} kinds
 * @property {(import("./common.js").Call["request"] & Record<"webhook" | "cause" | "first" | "last", string | null>
 *   & {calls: number})[]} unchecked
 * @property {{user: string, calls: number}[]} senders
 * @property {import("./common.js").Call[]} slowest
 * @property {import("./common.js").Call[]} examples
 * @property {import("./plot.js").Slice[]} timeline
 * @property {(Record<"code" | "webhook" | "message", string> & {command: string | null, patch: unknown})[]} advice
 * @property {Refusal[]} [refused]
 * @property {Refusal[]} [policy_failures]
 * @property {{webhook: string, calls: number, paths: string[], example: Request}[]} [changes]
 * @property {(Record<"took_ms" | "mutating_ms" | "validating_ms", number | null>
 *   & {time: string, request: Request, webhooks: string[]})[]} [slow_requests]
 * @property {Report} [audit_log]
 */
/** @typedef {import("./common.js").Call["request"]} Request */
/** @typedef {Request & Record<"by" | "cause" | "message" | "last", string | null> & {requests: number}} Refusal */
/** @typedef {import("./totals.js").Totals & import("./causes.js").Causes & Lists} Report */

/** @type {Report} */
const report = JSON.parse(byId("data").textContent ?? "");

/**
 * @param {string} title
 * @param {string[]} columns A leading `#` marks a column of numbers.
 * @param {import("./common.js").Child[][]} rows
 * @param {string} [place]
 */
function section(title, columns, rows, place = "sections") {
  if (rows.length === 0) return;
  const titles = columns.map((column) => column.replace("#", ""));
  /** @type {(tag: string, cells: import("./common.js").Child[]) => HTMLElement} */
  const line = (tag, cells) => {
    const nodes = cells.map((cell, at) => el(columns[at][0] === "#" ? `${tag}.number` : tag, cell ?? "–"));
    // A narrow window has no head, and puts its title before each cell.
    nodes.forEach((node, at) => (node.dataset.title = titles[at]));
    return el("tr", ...nodes);
  };
  const head = el("thead", line("th", titles));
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

/**
 * @param {string} title
 * @param {Refusal[]} [list]
 */
function refusals(title, list = []) {
  section(
    title,
    ["Object", "Last (UTC)", "User", "By", "Why", "#Times"],
    list.map((it) => [
      subject(it),
      during({ first: it.last, last: it.last }),
      it.user,
      it.by,
      [it.cause, it.message].filter(Boolean).join(": "),
      count(it.requests),
    ]),
  );
}

/**
 * @param {Report} part
 * @param {string} suffix What each title ends in.
 */
function showLists(part, suffix) {
  section(
    `Why calls failed${suffix}`,
    ["Cause", "#Calls", "When and where", "What happened", "Next step"],
    part.failures.map((failures) => [
      el("span.badge.failed", failures.cause),
      count(failures.calls),
      whenAndWhere(failures, 10),
      el("div", prose("div", failures.meaning), failures.example && el("div.dim.mono", failures.example)),
      prose("div", failures.next),
    ]),
  );
  section(
    `Admitted unchecked${suffix}`,
    ["Object", "When (UTC)", "Verb", "User", "Webhook", "Cause", "#Calls"],
    part.unchecked.map((it) => [subject(it), during(it), it.operation, it.user, it.webhook, it.cause, count(it.calls)]),
  );
  refusals(`Refused${suffix}`, part.refused);
  refusals(`Failed a policy that only audits${suffix}`, part.policy_failures);
  section(
    `Who changed what${suffix}`,
    ["Webhook", "#Calls", "Last object", "Paths"],
    (part.changes ?? []).map((it) => [
      it.webhook,
      count(it.calls),
      subject(it.example),
      el("span.mono", it.paths.join(", ")),
    ]),
  );
  section(
    `Slow requests${suffix}`,
    ["Object", "When (UTC)", "#Took", "#Mutating", "#Validating", "Known to be called"],
    (part.slow_requests ?? []).map((it) => [
      subject(it.request),
      during({ first: it.time, last: it.time }),
      ...[it.took_ms, it.mutating_ms, it.validating_ms].map(took),
      it.webhooks.join(", "),
    ]),
  );
  section(
    `Advice${suffix}`,
    ["Webhook", "Advice", "What was seen"],
    part.advice.map((it) => [
      it.webhook,
      it.code,
      el("div", el("div", it.message), it.patch ? el("div.dim.mono", it.command ?? JSON.stringify(it.patch)) : null),
    ]),
  );
  percentiles(`By webhook${suffix}`, "Webhook", part.webhooks);
  percentiles(`By kind${suffix}`, "Kind", part.kinds);
}

function showVerdict() {
  const part = report.audit_log?.outcomes.failed && !report.outcomes.failed ? report.audit_log : report;
  const { calls, outcomes, admitted_unchecked: unchecked, failures } = part;
  const commonest = failures[0] ? `, most often with ${failures[0].cause}` : "";
  const admitted = unchecked ? `; ${count(unchecked)} let an object in unchecked` : "";
  const failed =
    part.requests === undefined
      ? `${count(outcomes.failed)} of ${counted(calls, "call")}`
      : counted(outcomes.failed ?? 0, "call");
  const words = [el("b", `${failed} failed`), `${commonest}${admitted}.`];
  byId("verdict").classList.add(outcomes.failed ? "bad" : "good");
  byId("verdict").append(el("p", ...words));
}

const list = new CallList();
const chart = new Chart((opened, { calls }) => {
  const examples = report.examples.filter((call) => covers(opened, Date.parse(call.time)));
  examples.sort((a, b) => Number(!a.cause) - Number(!b.cause) || b.timing.total_ms - a.timing.total_ms);
  listCalls(`Calls of ${spanText(opened)}`, examples, opened);
  const shown = examples.reduce((sum, call) => sum + (call.repeats ?? 1), 0);
  const cut = shown < calls ? ": the slowest of each result. The log has the rest." : ".";
  byId("shown").textContent = `${count(shown)} of ${counted(calls, "call")}${cut}`;
  // After the press, which would take the focus back to the chart.
  setTimeout(() => {
    byId("examples").scrollIntoView({ block: "nearest" });
    if (examples.length > 0) list.rowOf(examples[0]).focus();
  });
});

/**
 * @param {string} title
 * @param {import("./common.js").Call[]} calls
 * @param {import("./chart.js").Span | null} opened
 */
function listCalls(title, calls, opened) {
  byId("listed").textContent = title;
  byId("shown").textContent = "";
  byId("slice").hidden = !opened;
  list.replace(calls);
  list.choose(calls[0] ?? null);
  chart.show(report.timeline, opened);
}

dateTimesIfApart(report.from, report.to);
const span = [report.from, report.to].map((time) => time?.slice(0, 19).replace("T", " "));
byId("span").textContent = report.from ? `${span.join(" to ")} UTC` : "";
byId("caveats").append(...[...report.caveats, ...(report.audit_log?.caveats ?? [])].map((caveat) => el("li", caveat)));
showVerdict();
showTotals(report);
showFailingPod(report);
showLists(report, "");
if (report.audit_log) showLists(report.audit_log, ", from the audit log");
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

const listSlowest = () => listCalls("Slowest calls", report.slowest, null);
byId("slice").addEventListener("click", listSlowest);
listSlowest();
