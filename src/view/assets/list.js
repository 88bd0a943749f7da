import { byId, count } from "./common.js";
import { closeDetail, openDetail, showCall } from "./detail.js";
import { callHead, callRow } from "./row.js";

/** @typedef {import("./common.js").Call} Call */

const PAGE = 200;
/** New calls push the row that has the focus down this far, and then wait. */
const DRIFT = 3;

/** The table of calls, and which of them the detail shows. */
export class CallList {
  /** @type {Call | null} */
  chosen = null;
  /** @type {Call[]} */
  #calls = [];
  /** @type {Call[]} What the list would hold if the reader were not in the middle of it. */
  #latest = [];
  #limit = PAGE;
  /** @type {WeakMap<Call, HTMLElement>} */
  #rows = new WeakMap();
  #body = byId("calls");
  #scroller = byId("scroller");

  constructor() {
    byId("head").append(callHead());
    this.#body.addEventListener("keydown", (event) => this.#onKey(event));
    byId("more").addEventListener("click", () => this.#moveTo(this.#limit));
    byId("newer").addEventListener("click", () => this.replace(this.#latest));
    byId("close").addEventListener("click", () => this.#backToRow());
    byId("pane").addEventListener("keydown", (event) => event.key === "Escape" && this.#backToRow());
  }

  /** @param {Call} call */
  rowOf(call) {
    let row = this.#rows.get(call);
    if (!row) {
      row = callRow(call);
      row.addEventListener("focus", () => this.choose(call));
      row.addEventListener("click", () => openDetail());
      this.#rows.set(call, row);
    }
    return row;
  }

  /** For when rows would read differently now. */
  forgetRows() {
    this.#rows = new WeakMap();
  }

  /** @param {Call | null} call */
  choose(call) {
    if (call !== this.chosen) showCall(call);
    this.chosen = call;
    this.#render();
  }

  /**
   * Starts again from the top.
   * @param {Call[]} calls
   */
  replace(calls) {
    [this.#calls, this.#latest, this.#limit, this.#scroller.scrollTop] = [calls, calls, PAGE, 0];
    this.#render();
  }

  /**
   * Takes newer calls, unless that would move what is being read.
   * @param {Call[]} calls
   */
  update(calls) {
    this.#latest = calls;
    const hasFocus = [this.#body, byId("pane")].some((node) => node.contains(document.activeElement));
    const isReading = hasFocus && this.chosen && this.#calls.includes(this.chosen);
    const wouldLoseRow = isReading && !calls.slice(0, DRIFT + 1).some((call) => call === this.chosen);
    if (!wouldLoseRow && !this.#body.matches(":hover") && this.#scroller.scrollTop === 0) this.#calls = calls;
    this.#render();
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const at = this.#calls.findIndex((call) => call === this.chosen);
    const places = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + 10, PageUp: at - 10, Home: 0, End: Infinity };
    const place = new Map(Object.entries(places)).get(event.key);
    if (place !== undefined) this.#moveTo(place);
    else if (event.key === "Enter") openDetail({ focus: true });
    else if (event.key === "Escape") closeDetail();
    else return;
    event.preventDefault();
  }

  /** @param {number} place */
  #moveTo(place) {
    const at = Math.max(0, Math.min(place, this.#calls.length - 1));
    this.#limit = Math.max(this.#limit, (Math.floor(at / PAGE) + 1) * PAGE);
    this.#render();
    this.rowOf(this.#calls[at]).focus();
  }

  #backToRow() {
    closeDetail();
    if (this.chosen) this.rowOf(this.chosen).focus();
  }

  #render() {
    const shown = this.#calls.slice(0, this.#limit);
    const tabStop = shown.find((call) => call === this.chosen) ?? shown[0];
    const rows = shown.map((call) => {
      const row = this.rowOf(call);
      row.classList.toggle("chosen", call === this.chosen);
      row.ariaCurrent = call === this.chosen ? "true" : null;
      row.tabIndex = call === tabStop ? 0 : -1;
      return row;
    });
    // Rows that stay are left in place, so that focus and a click under way survive an update.
    const wanted = new Set(/** @type {Element[]} */ (rows));
    for (const row of Array.from(this.#body.children)) if (!wanted.has(row)) row.remove();
    rows.forEach((row, index) => {
      if (this.#body.children[index] !== row) this.#body.insertBefore(row, this.#body.children[index] ?? null);
    });
    const left = this.#calls.length - shown.length;
    byId("more").hidden = left === 0;
    byId("more").textContent = `Show ${count(Math.min(left, PAGE))} more of ${count(left)}`;
    byId("newer").hidden = this.#latest[0] === this.#calls[0];
  }
}
