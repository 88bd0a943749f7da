import { badge, bar, byId, el, factList, prose, subject, took } from "./common.js";

const PHASES = { dns: "DNS", connect: "Connect", tls: "TLS", send: "Send", wait: "Wait", receive: "Receive" };
/** @type {Record<string, string | undefined>} */
const EFFECTS = {
  admitted: "This webhook admitted the request.",
  rejected: "The apiserver rejected the request.",
  failed_open: "Failed open: the apiserver went on without this webhook's check.",
};

/** @param {import("./common.js").Call} call */
function waterfall(call) {
  if (call.source) return el("p.dim", "An audit log does not say how long a call took.");
  const { timing } = call;
  const phases = Object.entries(PHASES).flatMap(([name, label]) => {
    const ms = timing[`${name}_ms`];
    return typeof ms === "number" ? [{ name, label, ms }] : [];
  });
  const whole = Math.max(
    timing.total_ms,
    phases.reduce((sum, phase) => sum + phase.ms, 0),
    0.001,
  );
  const rows = [];
  let offset = 0;
  for (const { name, label, ms } of phases) {
    const tone = call.cause && call.phase === name ? "failed" : "patched";
    rows.push(el("span", label), bar(ms / whole, tone, offset / whole), el("span.number", took(ms)));
    offset += ms;
  }
  rows.push(el("b", "Total"), bar(timing.total_ms / whole, "forwarded"), el("b.number", took(timing.total_ms)));
  return el("div.waterfall", ...rows);
}

/** @param {import("./common.js").Call} call */
function effectOf({ outcome, effect, request }) {
  if (outcome === "failed" && effect === "unknown")
    return "Whether the apiserver went on without this check is not known.";
  return effect === "failed_open" && request.dry_run ? `${EFFECTS[effect]} A dry run stores nothing.` : EFFECTS[effect];
}

/** On a narrow window, the detail shows only while it is open. */
export function openDetail({ focus = false } = {}) {
  byId("pane").classList.add("opened");
  if (focus) byId("pane").focus();
}

export function closeDetail() {
  byId("pane").classList.remove("opened");
}

/** @param {import("./common.js").Call | null} call */
export function showCall(call) {
  byId("pane").scrollTop = 0;
  if (!call) return byId("detail").replaceChildren(el("p.dim", "Choose a call to see where its time went."));
  const { request, response, timing, connection, late_answer: late } = call;
  /** @type {(title: string, text: string | null | undefined, style: string) => HTMLElement[]} */
  const block = (title, text, style) => (text ? [el("h3", title), el(style, text)] : []);
  const budget = timing.budget_ms;
  const facts = factList({
    "Stands for": call.repeats && `${call.repeats} failed handshakes`,
    Timeout: budget && `${took(budget)}, ${((100 * timing.total_ms) / budget).toFixed(1)}% used`,
    "Late answer": late && `${late.outcome}, ${took(late.late_ms)} too late`,
    Notes: call.notes.join(", "),
    Webhook: [call.webhook, call.path].filter(Boolean).join(" "),
    Started: !call.time.startsWith("1970") && call.time,
    User: request.user,
    Pod: [call.pod, call.pod_event].filter(Boolean).join(": "),
    Caller: connection.caller,
    Upstream: connection.upstream && connection.upstream + (connection.reused ? ", reused connection" : ""),
    Trace: call.trace_id,
    UID: request.uid,
  });
  byId("detail").replaceChildren(
    el(
      "div.title",
      el("h2", [request.operation, subject(request), request.dry_run && "(dry run)"].filter(Boolean).join(" ")),
      badge(call),
    ),
    prose("p.dim", [call.meaning, effectOf(call)].filter(Boolean).join(" ")),
    ...(call.next ? [el("h3", "Next step"), prose("p.next", call.next)] : []),
    waterfall(call),
    ...block("Evidence", call.detail, "pre"),
    ...block("Message", response.message, "pre.message"),
    ...block("Warnings", response.warnings.join("\n"), "pre"),
    ...block("Patch", response.patch.map((step) => `${step.op} ${step.path}`).join("\n"), "pre"),
    facts,
  );
}
