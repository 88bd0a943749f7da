import { drawChart } from "./chart.js";
import { byId, callHead, callRow, count, showTotals, subject } from "./common.js";
import { showCall } from "./detail.js";

/** @typedef {import("./common.js").Call & {id: number, shelf: number, slow: boolean}} Kept */
/** @typedef {{run: number, last: number, oldest: number[], totals: import("./common.js").Totals, calls: Kept[]}} Update */

const ROWS = 200;
const POLL_MS = 500;
const search = /** @type {HTMLInputElement} */ (byId("search"));
const view = { run: -1, last: 0, paused: false, only: "all", chosen: 0, calls: /** @type {Kept[]} */ ([]) };
/** @type {WeakMap<Kept, HTMLElement>} */
const rowOf = new WeakMap();

/** @param {Kept} call */
function matches(call) {
  const is = view.only === "all" || [call.outcome, call.effect, call.slow && "slow"].includes(view.only);
  const { request, response } = call;
  const fields = [
    call.webhook,
    call.path,
    call.pod,
    call.outcome,
    call.cause,
    call.detail,
    call.trace_id,
    ...call.notes,
  ];
  const text = [...fields, subject(request), request.operation, request.user, request.uid, response.message]
    .join(" ")
    .toLowerCase();
  return (
    is &&
    search.value
      .toLowerCase()
      .split(/\s+/)
      .every((word) => text.includes(word))
  );
}

/** @param {Kept} call */
function choose(call) {
  view.chosen = call.id;
  showCall(call);
  render();
}

function render() {
  const calls = view.calls.filter(matches);
  const rows = calls
    .slice(-ROWS)
    .reverse()
    .map((call) => {
      const row = rowOf.get(call) ?? callRow(call, () => choose(call));
      rowOf.set(call, row);
      row.classList.toggle("chosen", call.id === view.chosen);
      return row;
    });
  // Rows that stay are left in place, so that focus and a click under way survive an update.
  const [body, wanted] = [byId("calls"), new Set(/** @type {Element[]} */ (rows))];
  for (const row of Array.from(body.children)) if (!wanted.has(row)) row.remove();
  rows.forEach((row, index) => {
    if (body.children[index] !== row) body.insertBefore(row, body.children[index] ?? null);
  });
  byId("shown").textContent = `${count(rows.length)} of ${count(view.calls.length)} kept`;
  byId("empty").textContent = rows.length ? "" : view.calls.length ? "No call fits the filters." : "Waiting for calls…";
  drawChart(
    calls.map((call) => ({
      at: Date.parse(call.time),
      ms: call.timing.total_ms,
      budget: call.timing.budget_ms,
      tone: call.outcome,
      label: call.cause ?? call.outcome,
      chosen: call.id === view.chosen,
      open: () => choose(call),
    })),
  );
}

/** @param {Update} update */
function take(update) {
  if (update.run !== view.run) {
    const missedSome = view.last > 0;
    Object.assign(view, { run: update.run, last: 0, chosen: 0, calls: [] });
    if (missedSome) return;
  }
  if (update.last > 0 && update.last === view.last) return;
  view.last = update.last;
  view.calls = [...view.calls, ...update.calls].filter((call) => call.id >= update.oldest[call.shelf]);
  showTotals(update.totals);
  const first = view.chosen === 0 && view.calls.findLast((call) => call.outcome === "failed");
  if (first) choose(first);
  else render();
}

async function poll() {
  let state = "paused";
  if (!view.paused) {
    try {
      const answer = await fetch(`calls?after=${view.last}`, { signal: AbortSignal.timeout(15_000) });
      const update = await answer.json();
      if (!view.paused) take(update);
      state = "live";
    } catch {
      state = "disconnected";
    }
  }
  byId("state").className = state;
  if (byId("state").textContent !== state) byId("state").textContent = state;
  setTimeout(poll, POLL_MS);
}

const choices = byId("only").querySelectorAll("button");
for (const button of choices) {
  button.addEventListener("click", () => {
    view.only = button.value;
    for (const other of choices) other.ariaPressed = String(other === button);
    render();
  });
}
byId("pause").addEventListener("click", () => {
  view.paused = !view.paused;
  byId("pause").textContent = view.paused ? "Resume" : "Pause";
});
search.addEventListener("input", render);
addEventListener("resize", render);
byId("head").append(callHead());
void poll();
