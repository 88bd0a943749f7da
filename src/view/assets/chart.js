import { byId, count, counted, el, took } from "./common.js";
import { PLOT_HEIGHT, STACKED, latencyLines, outcomeBars, shape, timeAxis, timeLabels } from "./plot.js";
import { during, lasting } from "./time.js";

/** @typedef {import("./plot.js").Slice} Slice */
/** @typedef {{first: number, last: number}} Span From `first` up to, but not including, `last`. */

/** @type {(slice: Slice) => Span} */
const spanOf = ({ start_unix_ms, width_ms }) => ({ first: start_unix_ms, last: start_unix_ms + width_ms });

/** @type {(span: Span, at: number) => boolean} */
export const covers = ({ first, last }, at) => first <= at && at < last;

/** @type {(span: Span) => string} */
export const spanText = (span) => during(span, span.last - span.first < 1000);

/**
 * The webhook whose calls came nearest to their timeout.
 * @param {Slice[]} slices
 */
function mostPressed(slices) {
  let worst = { name: "", share: -1 };
  for (const { name, max_ms, budget_ms } of slices.flatMap((slice) => slice.webhooks)) {
    const share = Math.min((max_ms ?? 0) / (budget_ms || Infinity), 1);
    if (share > worst.share) worst = { name, share };
  }
  return worst.name;
}

/**
 * @param {Slice} slice
 * @param {string} webhook
 */
function sliceText(slice, webhook) {
  const results = Object.entries({ ...slice.outcomes, failed: 0, ...slice.causes }).filter(([, calls]) => calls);
  const counts = results.map(([result, calls]) => `${count(calls)} ${result}`).join(", ");
  const latency = slice.webhooks.find(({ name }) => name === webhook);
  const times =
    latency &&
    `. ${webhook}: p50 ${took(latency.p50_ms)}, p99 ${took(latency.p99_ms)}, slowest ${took(latency.max_ms)}`;
  const whose = slice.webhooks.length > 1 ? " to all webhooks" : "";
  return `${spanText(spanOf(slice))}, ${counted(slice.calls, "call")}${whose}: ${counts}${times ?? ""}`;
}

/** Every call by slice of time, above one webhook's latency. A click or Enter opens a slice. */
export class Chart {
  /** @type {Slice[]} */
  #slices = [];
  /** @type {Span | null} */
  #opened = null;
  /** The time that the mouse or the arrow keys are on. */
  #pointed = NaN;
  #isPicked = false;
  #node = byId("chart");
  #picker = /** @type {HTMLSelectElement} */ (byId("webhook"));

  /** @param {(span: Span, slice: Slice) => void} open */
  constructor(open) {
    const openPointed = () => {
      const slice = this.#pointedSlice();
      if (slice) open(spanOf(slice), slice);
    };
    this.#node.addEventListener("pointermove", (event) => this.#point(this.#nearest(event.clientX)));
    this.#node.addEventListener("pointerleave", () => this.#point(undefined));
    this.#node.addEventListener("pointerdown", (event) => {
      this.#point(this.#nearest(event.clientX));
      if (event.button === 0) openPointed();
    });
    this.#node.addEventListener("keydown", (event) => {
      const [slice, step] = [this.#pointedSlice(), { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
      if (event.key === "Enter") openPointed();
      if (!step) return;
      event.preventDefault();
      this.#point(slice ? (this.#slices[this.#slices.indexOf(slice) + step] ?? slice) : this.#slices.at(-1));
    });
    this.#picker.addEventListener("change", () => {
      this.#isPicked = true;
      this.#draw();
    });
    new ResizeObserver(() => this.#draw()).observe(this.#node);
  }

  /**
   * @param {Slice[]} slices
   * @param {Span | null} opened
   */
  show(slices, opened) {
    [this.#slices, this.#opened] = [slices, opened];
    const names = [...new Set(slices.flatMap((slice) => slice.webhooks.map(({ name }) => name)))].sort();
    const kept = this.#isPicked && names.includes(this.#picker.value) ? this.#picker.value : null;
    if (names.join() !== Array.from(this.#picker.options, (option) => option.value).join()) {
      this.#picker.replaceChildren(...names.map((value) => Object.assign(el("option", value), { value })));
    }
    const webhook = kept ?? mostPressed(slices);
    if (this.#picker.value !== webhook) this.#picker.value = webhook;
    byId("latency-of").hidden = names.length === 0;
    this.#draw();
  }

  #pointedSlice() {
    return this.#slices.find((slice) => covers(spanOf(slice), this.#pointed));
  }

  /**
   * A slice may be a pixel wide, so a near miss counts.
   * @param {number} clientX
   */
  #nearest(clientX) {
    if (this.#slices.length === 0) return undefined;
    const axis = timeAxis(this.#slices, this.#node.clientWidth);
    const x = clientX - this.#node.getBoundingClientRect().left - axis.width / 2;
    /** @param {Slice} slice */
    const distance = (slice) => Math.abs(axis.x(slice.start_unix_ms) - x);
    return this.#slices.reduce((best, slice) => (distance(slice) < distance(best) ? slice : best));
  }

  /** @param {Slice | undefined} slice */
  #point(slice) {
    if (slice === this.#pointedSlice()) return;
    this.#pointed = slice?.start_unix_ms ?? NaN;
    this.#draw();
  }

  #draw() {
    const [slices, pointed, webhook] = [this.#slices, this.#pointedSlice(), this.#picker.value];
    const width = slices[0]?.width_ms ?? 1000;
    byId("slice-width").textContent = `Calls per ${width < 1000 ? took(width) : lasting(width)}`;
    const hint = slices.length > 0 ? "Choose a slice to see its calls." : "No calls to draw.";
    byId("readout").textContent = pointed ? sliceText(pointed, webhook) : hint;
    const outcomes = STACKED.filter((outcome) => slices.some((slice) => slice.outcomes[outcome]));
    byId("outcomes").replaceChildren(...outcomes.map((outcome) => el("span", el(`i.${outcome}`), outcome)));
    if (slices.length === 0) return this.#node.replaceChildren();

    const axis = timeAxis(slices, this.#node.clientWidth);
    const spans = [this.#opened, pointed && spanOf(pointed)];
    const bands = spans.flatMap((span) => {
      if (!span || span.last <= axis.start || span.first >= axis.end) return [];
      const [x, end] = [axis.x(span.first), axis.x(span.last)];
      return shape("rect", { x, width: Math.max(end - x, 2), y: 0, height: PLOT_HEIGHT - 18, class: "band" });
    });
    const parts = [...bands, ...outcomeBars(slices, axis), ...latencyLines(slices, axis, webhook), ...timeLabels(axis)];
    const viewBox = `0 0 ${this.#node.clientWidth} ${PLOT_HEIGHT}`;
    this.#node.replaceChildren(shape("svg", { viewBox, "aria-hidden": "true" }, ...parts));
  }
}
