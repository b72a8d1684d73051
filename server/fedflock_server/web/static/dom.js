// Names come from users and devices. They enter the page only through `element` and `escapeHtml`.

const byId = (id) => document.getElementById(id);

// A child that is a string becomes text, never markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child !== null));
  return node;
}

// Plotly interprets some HTML tags in its labels.
const escapeHtml = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

const shortened = (text, most) =>
  text.length > most ? `${text.slice(0, most / 2)}…${text.slice(1 - most / 2)}` : text;

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

const TASK_COLOURS = ["#7c5cdb", "#0e9f8a", "#e0662b", "#d6409f", "#2f8fd6", "#8a9a1b", "#a1683a", "#64748b"];
const taskColour = (view, name) =>
  TASK_COLOURS[view.tasks.findIndex((task) => task.name === name) % TASK_COLOURS.length];

function swatch(fill) {
  const node = element("span", "swatch");
  node.style.background = fill;
  return node;
}

// Builds a stacked bar. Each part is a [fraction, colour] pair.
function bar(...parts) {
  return element("span", "bar", ...parts.map(([share, fill]) => {
    const part = element("span");
    Object.assign(part.style, { width: `${100 * share}%`, background: fill });
    return part;
  }));
}

const TONES = new Map(Object.entries({
  completed: "good", chosen: "good", running: "busy", downloading: "busy", computing: "busy",
  uploading: "busy", target_missed: "warning", resting: "warning", "too slow to answer": "warning",
  "set aside": "warning", stopped: "bad", failed: "bad", silent: "bad", away: "bad",
}));
const pill = (word) => element("span", `pill ${TONES.get(word) ?? "plain"}`, word.replace("_", " "));

// A run or a task that has warnings is never shown in green.
function statusPill(status, warnings) {
  if (!warnings.length) return pill(status);
  const tone = TONES.get(status) === "bad" ? "bad" : "warning";
  return element("span", `pill ${tone}`, `${status.replace("_", " ")}, ${counted(warnings.length, "warning")}`);
}

const formatInteger = (number) => Math.round(number).toLocaleString("en");
const counted = (number, noun) => `${formatInteger(number)} ${noun}${number === 1 ? "" : "s"}`;
const formatRough = (number) => (number >= 100 ? formatInteger(number) : String(Number(number.toPrecision(2))));
const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;

function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(seconds < 1 ? 2 : seconds < 10 ? 1 : 0)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${(seconds / 86400).toFixed(1)} days`;
}

// Whether `data` differs from what `name` last drew. A needless redraw would close a tooltip.
const lastDrawn = new Map();
function hasChanged(name, data) {
  const before = lastDrawn.get(name);
  lastDrawn.set(name, JSON.stringify(data));
  return lastDrawn.get(name) !== before;
}

async function fetchJson(route) {
  // The document's own URL may contain a password, which `fetch` rejects, so it is not the base.
  const address = new URL(route, location.origin + location.pathname);
  return (await fetch(address, { signal: AbortSignal.timeout(30000) })).json();
}
