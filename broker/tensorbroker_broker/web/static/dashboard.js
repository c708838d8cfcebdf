// Asks for the pool's status each second, and draws it.

import { element, histogram, meter, plot, update } from "./plots.js";

const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;
const STALE_SECONDS = 4;
const MOST_ROWS = 200;
const BATCH_BOUNDS = [1, 2, 4, 8, 16, 32, 64, Infinity];
const VERSION_DIGITS = 12;
const MOODS = { ready: "good", available: "good", unavailable: "idle", "on demand": "idle", waiting: "bad", silent: "bad" };

const count = (value) => value.toLocaleString("en-US", { maximumFractionDigits: value < 10 ? 1 : 0 });
const percent = (fraction) => `${Math.round(100 * fraction)}%`;
const delay = (seconds) => (seconds >= 1 ? `${count(seconds)} s` : `${Number((1000 * seconds).toPrecision(2))} ms`);
const orDash = (format, value) => (value ? format(value) : "–");

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${count(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([n]) => seconds >= 2 * n) ?? [1, "s"];
  return `${Math.max(0, Math.floor(seconds / length))} ${unit}`;
}

// Someone else's text, with what is invisible or would reverse its neighbours spelt out.
function text(value, className = "") {
  const shown = value.replace(/[\p{C}\p{Zl}\p{Zp}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
  return Object.assign(element("bdi", className, shown), { title: shown });
}

const state = (name) => element("span", `state ${MOODS[name] ?? ""}`, name);
const memory = ({ bytes, memory_limit: limit }, whole = limit) =>
  meter("green", bytes / whole, limit ? `${size(bytes)} of ${size(limit)}` : size(bytes));

// A narrow screen has no row of headings, and shows each beside its figure.
function cell(row, heading, kind, content) {
  const node = element("td", kind, content(row));
  node.dataset.heading = heading;
  return node;
}

// Each of `columns` is [heading, class, function of a row]. Rows past the limit are left out, so the least go last.
function table(rows, whenEmpty, columns) {
  if (!rows.length) return [element("p", "quiet", whenEmpty)];
  const headings = element("tr", "headings", ...columns.map(([heading, kind]) => element("th", kind, heading)));
  const lines = rows
    .slice(0, MOST_ROWS)
    .map((row) => element("tr", "", ...columns.map((column) => cell(row, ...column))));
  const rest = rows.length > MOST_ROWS ? [element("p", "quiet", `and ${rows.length - MOST_ROWS} more`)] : [];
  return [element("table", "", ...(columns[0][0] ? [headings] : []), ...lines), ...rest];
}

const PLOTS = {
  requests_per_second: { title: "Requests a second", colour: "blue", format: count, least: 10 },
  tokens_per_second: { title: "Tokens a second", colour: "teal", format: count, least: 10 },
  busy: { title: "Workers busy", colour: "amber", format: percent, least: 1 },
  clients: { title: "Clients", colour: "blue", format: count, least: 5 },
  bytes: { title: "Memory", colour: "green", format: size, least: 2 ** 20, binary: true },
  cache_bytes: { title: "KV cache", colour: "green", format: size, least: 2 ** 20, binary: true },
  queue_seconds_per_request: { title: "Mean queue time", colour: "red", format: delay, least: 1e-3 },
  batch_size: { title: "Mean batch size", colour: "violet", format: count, least: 2 },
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

  models: ({ models }) => {
    const name = (m) => {
      const same = m.same_as.length ? [element("p", "quiet", "with ", text(m.same_as.join(", ")))] : [];
      return element("div", "", text(m.name), ...same);
    };
    // Otherwise by name, so that rows stay where they are.
    const calledFirst = [...models].sort((a, b) => Boolean(b.calls || b.streams) - Boolean(a.calls || a.streams));
    return table(calledFirst, "No model is published.", [
      ["model", "name", name],
      ["calls", "number", (m) => count(m.calls)],
      ["errors", "number", (m) => element("span", m.errors_per_second ? "red" : "", count(m.errors))],
      ["calls/s", "number", (m) => count(m.calls_per_second)],
      ["p50", "number", (m) => orDash(delay, m.latency_p50_seconds)],
      ["p99", "number", (m) => orDash(delay, m.latency_p99_seconds)],
      ["queue", "number", (m) => orDash(delay, m.queue_seconds_per_call)],
      ["batch", "number", (m) => orDash(count, m.batch_size)],
      ["streams", "number", (m) => orDash(count, m.streams)],
      ["tokens/s", "number", (m) => (m.generated_tokens ? count(m.tokens_per_second) : "–")],
      ["first token", "number", (m) => orDash(delay, m.first_token_p50_seconds)],
      ["weights", "number", (m) => size(m.weight_bytes)],
      ["KV cache", "number", (m) => orDash(size, m.cache_bytes)],
    ]);
  },

  workers: ({ workers }) =>
    table(workers, "No worker has started.", [
      ["worker", "name", (w) => text(w.name)],
      ["state", "", (w) => state(w.state)],
      ["pid", "number", (w) => orDash(String, w.pid)],
      ["adapter", "", (w) => text(w.adapter)],
      ["memory", "long", (w) => memory(w)],
      ["busy", "", (w) => meter("amber", w.busy, percent(w.busy))],
      ["clients", "number", (w) => count(w.clients)],
      ["req/s", "number", (w) => count(w.requests_per_second)],
      ["queue", "number", (w) => delay(w.queue_seconds_per_request)],
      ["batch", "number", (w) => orDash(count, w.batch_size)],
      ["restarts", "number", (w) => count(w.restarts)],
      ["last exit", "long", (w) => text(w.last_exit ? `${duration(w.seconds_since_exit)} ago: ${w.last_exit}` : "–", "quiet")],
    ]),

  clients: ({ clients }) => {
    const most = clients.reduce((largest, client) => Math.max(largest, client.bytes), 0);
    // Rounded, so that rows do not trade places on noise.
    const rank = (client) => Math.round(10 * client.busy);
    const busiest = [...clients].sort((a, b) => rank(b) - rank(a) || b.bytes - a.bytes || a.pid - b.pid);
    return table(busiest, "No client is connected.", [
      ["program", "name", (c) => text(c.program || "–")],
      ...(clients.some((c) => c.key) ? [["key", "", (c) => text(c.key || "–")]] : []),
      ...(clients.some((c) => c.host) ? [["host", "", (c) => text(c.host || "–")]] : []),
      ["pid", "number", (c) => String(c.pid)],
      ["worker", "", (c) => text(c.worker || "–")],
      ["memory", "long", (c) => memory(c, c.memory_limit ?? most)],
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
    if (!runs.length) return [element("p", "quiet", "No model or compiled function has run.")];
    const columns = BATCH_BOUNDS.map((high, n) => {
      const low = (BATCH_BOUNDS[n - 1] ?? 0) + 1;
      const inside = runs.filter(([callers]) => low <= Number(callers) && Number(callers) <= high);
      return [low === high ? `${low}` : high === Infinity ? `${low}+` : `${low}–${high}`, inside.reduce((sum, [, times]) => sum + times, 0)];
    });
    return [histogram(columns)];
  },

  fallbacks: ({ workers }) =>
    table(totals(workers, "fallbacks").sort((a, b) => b[1] - a[1]), "None.", [
      ["", "prose", ([reason]) => text(reason)],
      ["", "number", ([, times]) => count(times)],
    ]),

  published: ({ published, time }) =>
    table([...published].sort((a, b) => b.bytes - a.bytes), "Nothing.", [
      ["name", "name", (object) => text(object.name)],
      ["kind", "", (object) => object.kind || "–"],
      ["version", "", (object) => element("code", "", object.version.slice(0, VERSION_DIGITS) || "–")],
      ["age", "number", (object) => (object.published ? duration(time - object.published) : "–")],
      ["size", "number", (object) => size(object.bytes)],
    ]),
};

let last = null; // the status that is drawn
let takenAt = 0; // when the broker took it, by this page's clock
let answers = true;

function showConnection() {
  const age = last ? (Date.now() - takenAt) / 1000 : 0;
  const stale = !answers || age > STALE_SECONDS;
  const [name, mood] = stale ? ["the pool does not answer", "bad"] : last.stopping ? ["stopping", ""] : ["live", "good"];
  const connection = document.getElementById("connection");
  connection.className = `state ${mood}`;
  update(connection, [name]);
  update(document.getElementById("age"), stale && last ? [`these figures are ${duration(age)} old`] : []);
  document.body.classList.toggle("stale", stale);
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
  answers = pool !== null;
  if (pool) {
    [last, takenAt] = [pool, Date.now() - 1000 * pool.age_seconds];
    for (const [id, draw] of Object.entries(PARTS)) update(document.getElementById(id), draw(pool));
  }
  showConnection();
}

// The figures also grow old while a request hangs.
refresh().then(() => setInterval(showConnection, REFRESH_MS));
