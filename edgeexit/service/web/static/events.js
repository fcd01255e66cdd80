// The list of recent events, with their snapshots.

import { MAX_LIST_COUNT, getActiveView, requestApi, startPolling, store } from "./api.js";
import { createElement, getElement, renderIfChanged } from "./dom.js";
import { formatDuration, formatPercent, formatTime } from "./format.js";

const PAGE_SIZE = 12;
let visibleCount = PAGE_SIZE;
let lastTransitionTimes = "";

async function updateEvents() {
  const events = await requestApi(`events?count=${Math.min(visibleCount + 1, MAX_LIST_COUNT)}`);
  renderIfChanged(getElement("events"), events.slice(0, visibleCount), (visible) => visible.map(createEventTile));
  getElement("no-events").hidden = events.length > 0;
  getElement("more-events").hidden = events.length <= visibleCount;
}

function createEventTile(event) {
  const title = event.label ?? (event.outcome === "unknown" ? "Unknown visitor" : "Camera failed");
  const placeholder = createElement("span.placeholder.hint", "No snapshot");
  let thumbnail = placeholder;
  if (event.snapshot) {
    // A more confident frame overwrites the file, so the query string invalidates the cached copy.
    const path = event.snapshot.split("/").map(encodeURIComponent).join("/");
    const href = `api/snapshots/${path}?confidence=${event.confidence}`;
    const onerror = () => thumbnail.replaceWith(placeholder);
    const image = createElement("img", { src: href, alt: title, loading: "lazy", onerror });
    thumbnail = createElement("a", { href, target: "_blank" }, image);
  }
  const region = event.region === "frame" ? null : event.region;
  const details = [formatTime(event.time), region, event.seconds === null ? null : formatDuration(event.seconds)];
  const confidence = event.label && createElement("span.hint", ` ${formatPercent(event.confidence)}`);
  const caption = createElement(
    "div.caption",
    createElement("span.one-line", createElement("strong", title), confidence),
    createElement("span.hint.one-line", details.filter(Boolean).join(" · ")),
  );
  return createElement("li", thumbnail, caption);
}

/** Fetch the events if a region's state has changed: an event starts or ends only then. */
export function refreshEventsIfChanged() {
  const transitionTimes = Object.values(store.status.regions).map((region) => region.since).join();
  if (transitionTimes !== lastTransitionTimes) refreshEvents();
  lastTransitionTimes = transitionTimes;
}

getElement("more-events").onclick = () => {
  visibleCount += 2 * PAGE_SIZE;
  refreshEvents();
};
const refreshEvents = startPolling(updateEvents, () => 60000, () => store.status && getActiveView() === "live");
