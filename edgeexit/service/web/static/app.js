// Entry point: login, navigation between the two views, status polling and the mode switch.

import { getActiveView, requestApi, startPolling, store } from "./api.js";
import { renderCharts } from "./charts.js";
import { createElement, getElement, renderIfChanged, renderRadioGroup, withErrorToast } from "./dom.js";
import { refreshEventsIfChanged } from "./events.js";
import { formatDuration, formatNumber } from "./format.js";
import { renderPredictions, renderPreviewNotice } from "./live.js";
import { renderTeaching } from "./teach.js";

const SETUP_INTERVAL_MS = 10000;
const MODE_SWITCH_TIMEOUT_MS = 4000;
let setupFetchedAt = 0;
let pendingSwitch = null; // A requested mode, shown as selected until the status confirms it.

async function updateStatus() {
  let status;
  try {
    status = await requestApi("status");
  } catch (error) {
    renderPreviewNotice(`${error.message} Trying again.`);
    throw error;
  }
  if (status.model !== store.status?.model || Date.now() - setupFetchedAt > SETUP_INTERVAL_MS) {
    store.setup = await requestApi("setup");
    setupFetchedAt = Date.now();
  }
  store.status = status;
  if (pendingSwitch && (pendingSwitch.mode === status.mode || Date.now() > pendingSwitch.deadline)) pendingSwitch = null;
  if (getElement("app").hidden) setTimeout(() => dispatchEvent(new Event("authenticated")));
  getElement("app").hidden = false;
  getElement("name").textContent = store.setup.name;
  document.title = `${store.setup.name} · edgeexit`;
  getElement("logout").hidden = !store.setup.has_password;
  renderIfChanged(getElement("errors"), Object.values(status.problems), (messages) =>
    messages.map((message) => createElement("li", message)),
  );
  renderMode();
  renderPreviewNotice();
  renderPredictions();
  renderCharts();
  renderTeaching();
  refreshEventsIfChanged();
}

function renderMode() {
  const { mode, active_mode: activeMode, reason, target_fps: fps, ...status } = store.status;
  const options = store.setup.modes.map((name) => [name, name]);
  renderRadioGroup(getElement("modes"), options, pendingSwitch?.mode ?? mode, switchMode);
  const prefix = mode === "auto" && activeMode !== "pause" ? "Now near " : "Now ";
  getElement("reason").replaceChildren(prefix, createElement("strong", activeMode), `: ${reason}.`);
  const frameRate =
    fps === null ? "Every frame"
    : fps >= 1 ? `${formatNumber(fps)} fps`
    : `A frame every ${formatDuration(1 / fps)}`;
  const metric = status.expected_accuracy === null ? "agreement" : "accuracy";
  const expectation = `${(status[`expected_${metric}`] * 100).toFixed(1)}% ${metric} expected`;
  getElement("operating-point").textContent =
    activeMode === "pause" ? "The camera is off." : `${frameRate} · ${expectation} · ${status.expected_ms.toFixed(1)} ms`;
}

const switchMode = withErrorToast(async (mode) => {
  pendingSwitch = { mode, deadline: Date.now() + MODE_SWITCH_TIMEOUT_MS };
  try {
    await requestApi("mode", "PUT", { mode });
  } catch (error) {
    pendingSwitch = null;
    throw error;
  } finally {
    refreshStatus();
  }
});

function showActiveView() {
  const view = getActiveView();
  for (const section of document.querySelectorAll("[data-view]")) section.hidden = section.dataset.view !== view;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
}

getElement("login").onsubmit = async (event) => {
  event.preventDefault();
  try {
    await requestApi("login", "POST", { password: getElement("password").value });
  } catch (error) {
    getElement("login-error").textContent = error.message;
    getElement("password").select();
    return;
  }
  getElement("login-error").textContent = getElement("password").value = "";
  getElement("login").hidden = true;
  dispatchEvent(new Event("authenticated"));
};

getElement("logout").onclick = withErrorToast(async () => {
  await requestApi("logout", "POST");
  location.reload();
});

addEventListener("hashchange", showActiveView);
showActiveView();
const refreshStatus = startPolling(updateStatus, () => (pendingSwitch ? 250 : 1000));
