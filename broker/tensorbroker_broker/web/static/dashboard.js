// Asks for the pool's status each second, and draws it.

import { element, histogram, meter, plot } from "./plots.js";

const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;
const MOST_ROWS = 200;
const BATCH_BOUNDS = [1, 2, 4, 8, 16, 32, 64];
const MOODS = { ready: "good", available: "good", unavailable: "idle", "on demand": "idle", waiting: "bad" };

const count = (value) => value.toLocaleString("en-US", { maximumFractionDigits: value < 10 ? 1 : 0 });
const percent = (fraction) => `${Math.round(100 * fraction)}%`;
const delay = (seconds) => (seconds >= 1 ? `${count(seconds)} s` : `${Number((1000 * seconds).toPrecision(2))} ms`);

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${count(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([n]) => seconds >= 2 * n) ?? [1, "s"];
  return `${Math.floor(seconds / length)} ${unit}`;
}

// Someone else's text, with what is invisible or would reverse its neighbours spelt out.
function text(value, className = "") {
  const shown = value.replace(/[\p{C}\p{Zl}\p{Zp}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
  return Object.assign(element("bdi", className, shown), { title: shown });
}

const state = (name) => element("span", `state ${MOODS[name] ?? ""}`, name);
const memory = ({ bytes, memory_limit: limit }, whole = limit) =>
  meter("green", bytes / whole, limit ? `${size(bytes)} of ${size(limit)}` : size(bytes));

// Each of `columns` is [heading, class, function of a row].
function table(rows, whenEmpty, columns) {
  if (!rows.length) return [element("p", "quiet", whenEmpty)];
  const headings = element("tr", "", ...columns.map(([heading, kind]) => element("th", kind, heading)));
  const lines = rows
    .slice(0, MOST_ROWS)
    .map((row) => element("tr", "", ...columns.map(([, kind, cell]) => element("td", kind, cell(row)))));
  const rest = rows.length > MOST_ROWS ? [element("p", "quiet", `and ${rows.length - MOST_ROWS} more`)] : [];
  return [element("table", "", ...(columns[0][0] ? [headings] : []), ...lines), ...rest];
}

const PLOTS = {
  requests_per_second: { title: "Requests a second", colour: "blue", format: count, least: 10 },
  busy: { title: "Workers busy", colour: "amber", format: percent, least: 1 },
  bytes: { title: "Memory", colour: "green", format: size, least: 2 ** 20, binary: true },
  queue_seconds_per_request: { title: "Queue time a request", colour: "red", format: delay, least: 1e-3 },
  batch_size: { title: "Mean batch size", colour: "violet", format: count, least: 2 },
  clients: { title: "Clients", colour: "teal", format: count, least: 5 },
};

function totals(workers, field) {
  const sums = new Map();
  for (const [name, times] of workers.flatMap((worker) => Object.entries(worker[field]))) {
    sums.set(name, (sums.get(name) ?? 0) + times);
  }
  return [...sums];
}

const PARTS = {
  pool: (pool) => [text(pool.address), ` · pid ${pool.pid} · up ${duration(pool.uptime_seconds)}`],

  plots: ({ history }) =>
    Object.entries(PLOTS).map(([name, look]) => plot(look, history.seconds ?? [], history[name] ?? [])),

  workers: ({ workers }) =>
    table(workers, "No worker has started.", [
      ["worker", "", (w) => text(w.name)],
      ["state", "", (w) => state(w.state)],
      ["adapter", "", (w) => text(w.adapter)],
      ["memory", "", (w) => memory(w)],
      ["busy", "", (w) => meter("amber", w.busy, percent(w.busy))],
      ["clients", "number", (w) => count(w.clients)],
      ["req/s", "number", (w) => count(w.requests_per_second)],
      ["queue", "number", (w) => delay(w.queue_seconds_per_request)],
      ["batch", "number", (w) => (w.batch_size ? count(w.batch_size) : "–")],
      ["restarts", "number", (w) => count(w.restarts)],
      ["last exit", "", (w) => text(w.last_exit || "–", "quiet")],
    ]),

  clients: ({ clients }) => {
    const most = clients.reduce((largest, client) => Math.max(largest, client.bytes), 0);
    // Rounded, so that rows do not trade places on noise.
    const rank = (client) => Math.round(10 * client.busy);
    const busiest = [...clients].sort((a, b) => rank(b) - rank(a) || b.bytes - a.bytes || a.pid - b.pid);
    return table(busiest, "No client is connected.", [
      ["program", "", (c) => text(c.program || "–")],
      ...(clients.some((c) => c.key) ? [["key", "", (c) => text(c.key || "–")]] : []),
      ...(clients.some((c) => c.host) ? [["host", "", (c) => text(c.host || "–")]] : []),
      ["pid", "number", (c) => String(c.pid)],
      ["worker", "", (c) => text(c.worker)],
      ["memory", "", (c) => memory(c, c.memory_limit ?? most)],
      ["busy", "", (c) => meter("amber", c.busy, percent(c.busy))],
      ["req/s", "number", (c) => count(c.requests_per_second)],
      ["weight", "number", (c) => String(c.weight)],
    ]);
  },

  backends: ({ backends }) =>
    table(backends, "Looking for adapters.", [
      ["", "", (b) => b.name],
      ["", "prose", (b) => {
        const notes = b.reason ? [text(`${b.reason}. ${b.remedy}`)] : b.adapter ? [text(b.adapter)] : [];
        return element("div", "", state(b.state), element("p", "quiet", ...notes));
      }],
    ]),

  batches: ({ workers }) => {
    const runs = totals(workers, "batches");
    if (!runs.length) return [element("p", "quiet", "No compiled function has run.")];
    const columns = BATCH_BOUNDS.map((high, n) => {
      const low = (BATCH_BOUNDS[n - 1] ?? 0) + 1;
      const inside = runs.filter(([callers]) => low <= Number(callers) && Number(callers) <= high);
      return [low === high ? `${low}` : `${low}–${high}`, inside.reduce((sum, [, times]) => sum + times, 0)];
    });
    return [histogram(columns)];
  },

  fallbacks: ({ workers }) =>
    table(totals(workers, "fallbacks").sort((a, b) => b[1] - a[1]), "None.", [
      ["", "prose", ([reason]) => text(reason)],
      ["", "number", ([, times]) => count(times)],
    ]),

  published: ({ published }) =>
    table(published, "Nothing.", [
      ["", "", (object) => text(object.name)],
      ["", "number", (object) => size(object.bytes)],
    ]),
};

function showConnection(name, mood) {
  Object.assign(document.getElementById("connection"), { textContent: name, className: `state ${mood}` });
  document.body.classList.toggle("stale", mood === "bad");
}

async function fetchStatus() {
  try {
    const response = await fetch("status.json", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

async function refresh() {
  const pool = await fetchStatus();
  setTimeout(refresh, REFRESH_MS);
  if (!pool) return showConnection("the pool does not answer", "bad");
  showConnection(...(pool.stopping ? ["stopping", ""] : ["live", "good"]));
  const selection = getSelection();
  for (const [id, draw] of Object.entries(PARTS)) {
    const part = document.getElementById(id);
    // Redrawing would take away what the reader is about to copy.
    if (selection.isCollapsed || !part.contains(selection.anchorNode)) part.replaceChildren(...draw(pool));
  }
}

refresh();
