const DAY_MS = 864e5;
let showsDates = false;

/**
 * Times carry their date from now on if these ones fall on different days. Returns whether that is a change.
 * @param {(string | null)[]} times
 */
export function dateTimesIfApart(...times) {
  const days = new Set(times.flatMap((time) => (time ? Math.floor(Date.parse(time) / DAY_MS) : [])));
  const before = showsDates;
  showsDates = days.size > 1;
  return showsDates !== before;
}

/**
 * In UTC. The epoch is what a record without a time reads as.
 * @param {string | number | null} time
 * @param {boolean} [withMillis]
 */
export function clock(time, withMillis = false) {
  const date = new Date(time ?? 0);
  if (!date.getTime()) return "–";
  const text = date.toISOString().replace("T", " ");
  return text.slice(showsDates ? 0 : 11, withMillis ? 23 : 19);
}

/** @param {{first: string | number | null, last: string | number | null}} period */
export function during({ first, last }, withMillis = false) {
  return [...new Set([clock(first, withMillis), clock(last, withMillis)])].join(" to ");
}

/** @param {number} ms */
export function lasting(ms) {
  const seconds = Math.max(0, Math.floor(ms / 1000));
  if (seconds < 120) return `${seconds} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`;
}
