// Formatting of numbers, times and paths for display.

export const formatPercent = (fraction) => `${Math.round(fraction * 100)}%`;
export const formatNumber = (value) => String(Number(value.toPrecision(3)));
export const getFileName = (path) => path.split("/").pop();

export function formatDuration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${formatNumber(Math.round(seconds / 360) / 10)} h` : `${Math.round(seconds / 86400)} days`;
}

/** Return the local time of a Unix `timestamp`, with the date unless it is today. */
export function formatTime(timestamp) {
  const date = new Date(timestamp * 1000);
  const dateFormat = date.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return date.toLocaleString([], { ...dateFormat, hour: "numeric", minute: "2-digit" });
}
