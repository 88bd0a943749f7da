import { byId } from "./common.js";
import { clock, lasting } from "./time.js";

/**
 * @typedef {object} Link
 * @property {{now: string, since: string, last_call: string | null} | null} heard The last update.
 * @property {number} heardAt By the browser's clock.
 * @property {boolean} isPaused
 * @property {boolean} isBroken Whether the last poll failed.
 * @property {boolean} hasRestarted
 */

/** Four polls have gone unanswered by then. */
const STALE_MS = 2000;

/**
 * Says how far the page can be believed: how old its data is, and since when it counts.
 * @param {Link} link
 */
export function showStatus({ heard, heardAt, isPaused, isBroken, hasRestarted }) {
  const age = Date.now() - heardAt;
  const whenAsking = !heard ? "connecting" : age > STALE_MS ? "stale" : "live";
  const state = isPaused ? "paused" : isBroken ? "disconnected" : whenAsking;
  byId("state").className = state;
  // A screen reader announces each change.
  if (byId("state").textContent !== state) byId("state").textContent = state;
  document.body.classList.toggle("behind", heard !== null && state !== "live");
  if (!heard) return;
  const quiet = heard.last_call && lasting(Date.parse(heard.now) - Date.parse(heard.last_call));
  const whenLive = quiet ? `last call ${quiet} ago` : "no call yet";
  byId("age").textContent = state === "live" ? whenLive : `data is ${lasting(age)} old`;
  byId("since").textContent = `${hasRestarted ? "Restarted: totals" : "Totals"} since ${clock(heard.since)} UTC`;
}
