// The teaching view: capturing images, labelling them, and replacing the model.

import { MAX_LIST_COUNT, getActiveView, requestApi, startPolling, store } from "./api.js";
import { createElement, getElement, renderIfChanged, renderRadioGroup, withErrorToast } from "./dom.js";
import { formatDuration, formatPercent, getFileName } from "./format.js";

const PAGE_SIZE = 12;
const MAX_LABEL_BUTTONS = 3;
const MAX_MODEL_LABELS = 20;
const DEFAULT_KEEP_UNSURE = 200;
let summary = null; // The latest response of /api/teaching.
let selectedLabel = null; // The label whose images are listed; null lists the unlabelled ones.
let pendingLabel; // The label of a new capture job, which is selected once it has an image.
let visibleCount = PAGE_SIZE;
let images = [];
let toggleSyncTime = 0; // Until then, the summary does not overwrite the #keep-unsure toggle.

async function updateTeaching() {
  summary = await requestApi("teaching");
  if (pendingLabel === null || Object.hasOwn(summary.labels, pendingLabel)) {
    [selectedLabel, pendingLabel] = [pendingLabel, undefined];
  }
  if (selectedLabel !== null && !Object.hasOwn(summary.labels, selectedLabel)) selectedLabel = null;
  if (getActiveView() === "teach") {
    const query = new URLSearchParams({ count: Math.min(visibleCount, MAX_LIST_COUNT) });
    if (selectedLabel !== null) query.set("label", selectedLabel);
    images = await requestApi(`pictures?${query}`);
  }
  renderTeaching();
}

export function renderTeaching() {
  if (!summary) return;
  Object.assign(getElement("unlabelled-count"), { textContent: summary.unlabelled, hidden: !summary.unlabelled });
  renderCaptureForm();
  renderImages();
  renderModel();
}

/** Return the dataset's labels, then the model's if it has at most MAX_MODEL_LABELS. */
function listLabels() {
  const modelLabels = store.setup.labels.length <= MAX_MODEL_LABELS ? store.setup.labels : [];
  return [...new Set([...Object.keys(summary.labels), ...modelLabels])];
}

function renderCaptureForm() {
  const regions = Object.keys(store.setup.regions);
  const createOptions = (names) => names.map((name) => createElement("option", { value: name }, name));
  renderIfChanged(getElement("region"), regions, createOptions);
  renderIfChanged(getElement("labels"), listLabels(), createOptions);
  getElement("region-field").hidden = regions.length < 2;
  const job = summary.capture;
  getElement("start").hidden = Boolean(job);
  getElement("capture-status").hidden = !job;
  if (job) {
    const isPaused = store.status.active_mode === "pause";
    const intervalSeconds = Math.max(job.every_s, 1 / (store.status.target_fps ?? Infinity));
    const remaining = isPaused ? "paused" : `${formatDuration((job.count - job.taken) * intervalSeconds)} to go`;
    getElement("progress-text").textContent = `${job.label ?? "To label"}: ${job.taken} of ${job.count}, ${remaining}`;
    Object.assign(getElement("progress"), { max: job.count, value: job.taken });
  }
  if (Date.now() > toggleSyncTime) getElement("keep-unsure").checked = summary.keep_unsure > 0;
  const maxImages = summary.keep_unsure || DEFAULT_KEEP_UNSURE;
  getElement("keep-unsure-limit").textContent = `Up to ${maxImages} images, to label with a click`;
}

function renderImages() {
  const options = [
    [null, `To label · ${summary.unlabelled}`],
    ...Object.entries(summary.labels).map(([label, count]) => [label, `${label} · ${count}`]),
  ];
  renderRadioGroup(getElement("label-filter"), options, selectedLabel, (label) => {
    [selectedLabel, visibleCount] = [label, PAGE_SIZE];
    refreshTeaching();
  });
  const isMenuFocused = document.activeElement.matches("#images select");
  if (!isMenuFocused) renderIfChanged(getElement("images"), [images, listLabels()], () => images.map(createImageTile));
  const imageCount = selectedLabel === null ? summary.unlabelled : summary.labels[selectedLabel];
  getElement("no-images").hidden = images.length > 0;
  getElement("more-images").hidden = Math.min(imageCount, MAX_LIST_COUNT) <= visibleCount;
}

function createImageTile({ id, label, guess: predictedLabel, confidence }) {
  const updateImage = withErrorToast((method, body) => requestApi(`pictures/${id}`, method, body).finally(refreshTeaching));
  const suggestedLabels = label === null ? [...new Set([predictedLabel, ...listLabels()])].filter(Boolean) : [];
  const buttonLabels = suggestedLabels.slice(0, MAX_LABEL_BUTTONS);
  const buttons = buttonLabels.map((name) =>
    createElement(
      name === predictedLabel ? "button.one-line.predicted" : "button.one-line",
      { onclick: () => updateImage("PUT", { label: name }) },
      name === predictedLabel ? `${name} ${formatPercent(confidence)}` : name,
    ),
  );
  const menuLabels = listLabels().filter((name) => name !== label && !buttonLabels.includes(name));
  const options = [label === null ? "Other" : "Move to", ...menuLabels, "A new label…"];
  const menu = createElement("select", { ariaLabel: "Choose a label" }, options.map((text) => createElement("option", text)));
  menu.onchange = () => {
    const name = menuLabels[menu.selectedIndex - 1] ?? prompt("What is this?");
    menu.selectedIndex = 0;
    menu.blur();
    if (name?.trim()) updateImage("PUT", { label: name });
  };
  const deleteImage = () => (label === null || confirm(`Delete this image of ${label}?`)) && updateImage("DELETE");
  return createElement(
    "li",
    createElement("img", { src: `api/pictures/${id}.jpg`, alt: label ?? "An image to label", loading: "lazy" }),
    createElement("button.remove", { onclick: deleteImage, ariaLabel: "Delete" }, "×"),
    createElement("div.label-controls", buttons, menu),
  );
}

function renderModel() {
  const counts = Object.values(summary.labels);
  const total = counts.reduce((sum, count) => sum + count, 0);
  const hint = counts.length < 2 ? " Training needs at least two labels." : "";
  getElement("totals").textContent = `Images: ${total}. Labels: ${counts.length}.${hint}`;
  getElement("download").ariaDisabled = String(!total);
  getElement("model").textContent = getFileName(store.status.model);
  getElement("roll-back").hidden = !summary.previous_model;
  getElement("roll-back").textContent = `Go back to ${getFileName(summary.previous_model ?? "")}`;
}

/** Show `progressText` and disable the model buttons until `request` settles, then show its result. */
async function trackModelChange(progressText, request) {
  const showStatus = (textContent, className = "") => Object.assign(getElement("model-status"), { textContent, className });
  getElement("choose-model").disabled = getElement("roll-back").disabled = true;
  showStatus(progressText);
  try {
    const response = await request;
    showStatus(`${getFileName(response.model)} is live.`);
  } catch (error) {
    showStatus(error.message, "error");
  }
  getElement("choose-model").disabled = getElement("roll-back").disabled = false;
  refreshTeaching();
}

getElement("capture-form").onsubmit = withErrorToast(async (event) => {
  event.preventDefault();
  const job = await requestApi("capture", "POST", {
    label: getElement("label").value.trim() || null,
    region: getElement("region").value,
    count: getElement("count").valueAsNumber,
    seconds: Number(getElement("duration").value),
  });
  pendingLabel = job.label;
  refreshTeaching();
});
getElement("stop").onclick = withErrorToast(() => requestApi("capture", "DELETE").finally(refreshTeaching));
getElement("keep-unsure").onchange = withErrorToast(async () => {
  toggleSyncTime = Date.now() + 3000; // The summary is stale until the service reloads its config.
  await requestApi("teaching", "PUT", { keep_unsure: getElement("keep-unsure").checked ? DEFAULT_KEEP_UNSURE : 0 });
  setTimeout(refreshTeaching, 1500);
});
getElement("more-images").onclick = () => {
  visibleCount += 2 * PAGE_SIZE;
  refreshTeaching();
};
getElement("choose-model").onclick = () => getElement("upload").click();
getElement("upload").onchange = () => {
  const [file] = getElement("upload").files;
  if (file) {
    const request = requestApi(`model?name=${encodeURIComponent(file.name)}`, "PUT", file);
    trackModelChange(`Uploading and testing ${file.name}…`, request);
  }
  getElement("upload").value = "";
};
getElement("roll-back").onclick = () => trackModelChange("Rolling back…", requestApi("model/rollback", "POST"));

const getIntervalMs = () => (getActiveView() !== "teach" ? 30000 : summary.capture?.every_s < 5 ? 700 : 5000);
const refreshTeaching = startPolling(updateTeaching, getIntervalMs, () => store.status);
