// The live preview with its overlay of regions and predictions, and the card that explains them.

import { requestApi, startPolling, store } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { formatDuration, formatPercent } from "./format.js";

const MIN_CARD_INTERVAL_MS = 400; // Text that changes faster is unreadable.
const OUTCOME_TITLES = {
  unknown: "Unknown",
  ignored: "Ignored",
  empty: "Nothing there",
  paused: "Paused",
  unavailable: "No image",
};
let frame = null; // The latest response of /api/view.
let cardRenderedAt = 0;

async function updatePreview() {
  const nextFrame = await requestApi(`view?after=${frame?.number ?? -1}`);
  if (!nextFrame) return;
  const isFirstFrame = !frame;
  frame = nextFrame;
  getElement("preview-image").src = `data:image/jpeg;base64,${frame.jpeg}`;
  getElement("preview-image").hidden = false;
  getElement("viewport").style.setProperty("--aspect-ratio", frame.width / frame.height);
  renderOverlay();
  if (isFirstFrame) renderPreviewNotice();
  if (Date.now() - cardRenderedAt > MIN_CARD_INTERVAL_MS) renderPredictions();
}

// An area is [left, top, width, height] in fractions of the frame. A box is the same in pixels.
const normalizeBox = (box) => box.map((pixels, index) => pixels / (index % 2 ? frame.height : frame.width));
const isFullFrame = ([, , width, height]) => width * height > 0.999;

function createRectangle(selector, area, text) {
  const [left, top, width, height] = area.map((fraction) => `${fraction * 100}%`);
  return createElement(selector, { style: { left, top, width, height } }, createElement("span.one-line", text));
}

function renderOverlay() {
  const matchesBox = (area) =>
    frame.answers.some(({ box }) => normalizeBox(box).every((fraction, index) => Math.abs(fraction - area[index]) < 0.02));
  const areas = Object.entries(store.setup.regions)
    .filter(([, area]) => !isFullFrame(area))
    .map(([name, area]) => createRectangle(matchesBox(area) ? "div.area.boxed" : "div.area", area, name));
  const boxes = frame.answers.map(({ box, label, outcome, confidence }) => {
    const area = normalizeBox(box);
    const isLowConfidence = label && confidence < store.setup.min_confidence;
    const text = label ? `${label}${isLowConfidence ? "?" : ""} ${formatPercent(confidence)}` : OUTCOME_TITLES[outcome];
    const classes = `${isLowConfidence ? "unknown" : outcome}${isFullFrame(area) ? ".full-frame" : ""}`;
    return createRectangle(`div.box.${classes}`, area, text);
  });
  getElement("overlay").replaceChildren(...areas, ...boxes);
}

/** Dim the preview if it is not live, and show `errorMessage` or the reason from the status. */
export function renderPreviewNotice(errorMessage) {
  const text =
    errorMessage ??
    (store.status.active_mode === "pause" ? "Paused: the camera is off" : null) ??
    (store.status.problems.camera ? "The camera has failed" : null) ??
    (frame ? "" : "Waiting for the first frame");
  Object.assign(getElement("preview-notice"), { textContent: text, hidden: !text });
}

export function renderPredictions() {
  cardRenderedAt = Date.now();
  const regions = Object.entries(store.status.regions);
  getElement("predictions").replaceChildren(
    ...regions.map(([name, state]) => {
      const isCameraOff = ["paused", "unavailable"].includes(state.outcome);
      const predictions = isCameraOff ? [] : (frame?.answers ?? []).filter(({ region }) => region === name);
      const prediction = predictions.find(({ label }) => label === state.label) ?? predictions[0];
      const duration = `for ${formatDuration(Math.max(0, store.status.time - state.since))}`;
      const heading = createElement(
        "p.state",
        createElement("strong.one-line", state.label ?? OUTCOME_TITLES[state.outcome]),
        createElement("span.hint.one-line", name === "frame" ? duration : `${name} · ${duration}`),
      );
      const details = prediction ? createDetails(prediction, regions.length > 1 ? 1 : 3) : [];
      return createElement("div.prediction", heading, details);
    }),
  );
}

function createDetails(prediction, labelCount) {
  const topLabels = prediction.top.slice(0, labelCount).flatMap(([label, probability]) => [
    createElement("span.one-line", label),
    createElement("span.bar", createElement("i", { style: { width: formatPercent(probability) } })),
    createElement("span", formatPercent(probability)),
  ]);
  const exits = store.setup.segment_ms.map((_, index) => {
    const exitNumber = index + 1;
    const [className, text] =
      exitNumber < prediction.exit ? ["passed", "continued"]
      : exitNumber > prediction.exit ? ["skipped", "not run"]
      : ["taken", `${prediction.ms.toFixed(1)} ms`];
    const title = `${formatPercent(store.status.exit_shares[index] ?? 0)} of recent frames exit here`;
    return createElement(`li.${className}`, createElement("b", `Exit ${exitNumber} `), text, { title });
  });
  const explanation = prediction.why + (prediction.fresh ? "" : " Nothing has moved since.");
  return [
    createElement("div.top-labels", topLabels),
    createElement("ol.exits", exits),
    createElement("p.hint.explanation", explanation),
  ];
}

startPolling(updatePreview, () => 0, () => store.status);
