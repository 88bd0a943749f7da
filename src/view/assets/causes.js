import { byId, count, el, factList } from "./common.js";
import { during } from "./time.js";

/** @typedef {{name: string, calls: number}} Place */
/**
 * @typedef {object} Failures
 * @property {string} cause
 * @property {number} calls
 * @property {string} meaning
 * @property {string | null} example
 * @property {string} next
 * @property {string | null} first
 * @property {string | null} last
 * @property {Place[]} webhooks
 * @property {Place[]} pods
 */
/** @typedef {{failures: Failures[], failing_pod: {message: string} | null}} Causes */

/**
 * @param {Failures} failures
 * @param {number} named How many webhooks and pods to name.
 */
export function whenAndWhere(failures, named) {
  /** @param {Place[]} places */
  const listed = (places) => {
    const names = places.slice(0, named).map(({ name, calls }) => `${name} (${count(calls)})`);
    return names.join(", ") + (places.length > named ? ` and ${places.length - named} more` : "");
  };
  return factList({ When: during(failures), Webhooks: listed(failures.webhooks), Pods: listed(failures.pods) });
}

/** @param {Causes} causes */
export function showFailingPod({ failing_pod }) {
  byId("failing-pod").replaceChildren(failing_pod ? el("p", failing_pod.message) : "");
}
