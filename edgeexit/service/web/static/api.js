// API requests and polling. A hidden tab sends no request, so it adds no load to the device.

import { getElement } from "./dom.js";

const GET_TIMEOUT_MS = 30000;
const DISABLED_INTERVAL_MS = 1000;
const RETRY_INTERVAL_MS = 2000;

/** The largest `count` that the list endpoints accept. */
export const MAX_LIST_COUNT = 500;

/** The latest responses of /api/status and /api/setup, shared by all modules. */
export const store = { status: null, setup: null };

export const getActiveView = () => (location.hash === "#teach" ? "teach" : "live");

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Return the JSON response of /api/`path`, or throw an Error with a message for the user. */
export async function requestApi(path, method = "GET", body = undefined) {
  let response;
  try {
    response = await fetch(`api/${path}`, {
      method,
      body: body instanceof Blob ? body : JSON.stringify(body),
      signal: method === "GET" ? AbortSignal.timeout(GET_TIMEOUT_MS) : undefined,
    });
  } catch {
    throw new Error("The camera does not respond.");
  }
  if (response.status === 401 && getElement("login").hidden) {
    getElement("app").hidden = true;
    getElement("login").hidden = false;
    getElement("password").focus();
  }
  const json = await response.json().catch(() => null);
  if (!response.ok) throw new Error(json?.error ?? `The camera returned HTTP ${response.status}.`);
  return json;
}

/**
 * Call `update` repeatedly while `isEnabled()`, waiting `getIntervalMs()` between calls.
 * Return a function that triggers the next call immediately.
 */
export function startPolling(update, getIntervalMs, isEnabled = () => true) {
  let cancelSleep = () => {};
  let isTriggered = false;
  const triggerUpdate = () => {
    isTriggered = true;
    cancelSleep();
  };
  (async () => {
    for (;;) {
      isTriggered = false;
      let intervalMs = DISABLED_INTERVAL_MS;
      if (!document.hidden && getElement("login").hidden && isEnabled()) {
        // Errors are only logged here: the status poller shows connection failures to the user.
        intervalMs = await update().then(getIntervalMs, (error) => (console.warn(error), RETRY_INTERVAL_MS));
      }
      if (!isTriggered) await Promise.race([sleep(intervalMs), new Promise((resolve) => (cancelSleep = resolve))]);
    }
  })();
  for (const type of ["visibilitychange", "hashchange", "authenticated"]) addEventListener(type, triggerUpdate);
  return triggerUpdate;
}
