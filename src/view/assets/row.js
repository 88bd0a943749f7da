import { badge, bar, el, subject, took } from "./common.js";
import { clock } from "./time.js";

export function callHead() {
  const titles = ["Time (UTC)", "Result", "Took", "Webhook", "Object"];
  return el("tr", ...titles.map((title) => el(title === "Took" ? "th.number" : "th", title)));
}

/** @param {import("./common.js").Call} call */
export function callRow(call) {
  const { request, response, repeats } = call;
  const { total_ms, budget_ms } = call.timing;
  const verb = [request.operation, request.dry_run && "(dry run)"].filter(Boolean).join(" ");
  const isUnknown = call.outcome === "failed" && call.effect === "unknown";
  const marks = [
    repeats && el("b.mark", `× ${repeats}`),
    call.effect === "failed_open" && el("span.mark.failed", "failed open"),
    isUnknown && el("span.mark.denied", "effect unknown"),
    response.warnings.length > 0 && el("span.mark.denied", "warning"),
  ];
  const used = budget_ms ? bar(total_ms / budget_ms, call.outcome) : null;
  if (used) used.title = `of the ${took(budget_ms)} timeout`;
  return el(
    "tr.call",
    el("td.dim.mono", clock(call.time, true)),
    el("td", badge(call), ...marks.flatMap((mark) => (mark ? [" ", mark] : []))),
    el("td.number", took(call.source ? null : total_ms), used),
    el("td", call.webhook ?? call.path ?? "–"),
    el("td", verb && el("span.dim", `${verb} `), subject(request)),
  );
}
