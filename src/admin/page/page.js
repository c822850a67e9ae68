// Asks the sidecar for its figures every second, and shows what has changed.

import { POINTS, amount, chart, element, fanOut, say, table } from "./draw.js";

/**
 * @typedef {"requests" | "failed" | "abandoned" | "refused" | "asked" | "sent" | "saved" | "would_save" | "compared" | "would_be_wrong"} Count
 * @typedef {{ is_inbound: boolean, service: string, route: string, latency: [number, number][] } & Record<Count, number>} Route
 * @typedef {{ address: string, is_out: boolean, in_flight: number, latency: number | null }} Endpoint
 * @typedef {{ name: string, refusals: number, is_observed: boolean }} Refusals
 * @typedef {object} Figures
 * @property {string} name
 * @property {string} version
 * @property {string} mode
 * @property {boolean} is_draining
 * @property {number} seconds
 * @property {string | null} reload_error
 * @property {Route[]} routes
 * @property {(Refusals & { kind: string })[]} rules
 * @property {(Refusals & { limit: string })[]} most_limited
 * @property {Record<string, Endpoint[]>} endpoints
 */

const MAX_ROWS = 200;
const MAX_SERVICES = 12;

/** @type {Record<string, number[]>} */
const history = {};
/** @type {Figures | undefined} */
let last;

/** @param {Route[]} routes @param {Count} count */
const sum = (routes, count) => routes.reduce((total, route) => total + route[count], 0);
/** @param {string} name */
const orOther = (name) => name || "(other)";
/** @param {number} part @param {number} whole @param {number} digits */
const percent = (part, whole, digits) =>
  whole ? `${((100 * part) / whole).toFixed(digits)}%` : "";

/** In milliseconds, placed within its bucket as Prometheus does. @param {Route[]} now @param {Route[]} before @param {number} quantile */
function latency(now, before, quantile) {
  /** @param {Route[]} routes @param {number} at */
  const within = (routes, at) =>
    routes.reduce((total, route) => total + (route.latency[at]?.[1] ?? 0), 0);
  const rank = quantile * (sum(now, "requests") - sum(before, "requests"));
  let [lower, below] = [0, 0];
  for (const [at, [bound]] of (rank > 0
    ? (now.find((route) => route.latency.length)?.latency ?? [])
    : []
  ).entries()) {
    const count = within(now, at) - within(before, at);
    if (count >= rank) return 1000 * (lower + ((bound - lower) * (rank - below)) / (count - below));
    [lower, below] = [bound, count];
  }
  return 1000 * lower;
}

/** @param {string} name @param {string} style @param {number} value */
function series(name, style, value) {
  const values = (history[name] = [...(history[name] ?? []), Math.max(0, value)].slice(-POINTS));
  return { name, style, values };
}

/** @param {Figures} now @param {Figures} before */
function showCharts(now, before) {
  const seconds = now.seconds - before.seconds;
  // A sidecar with no inbound traffic shows its calls.
  const side = now.routes.some((route) => route.is_inbound);
  const [served, servedBefore] = [now, before].map(({ routes }) =>
    routes.filter((route) => route.is_inbound === side),
  );
  /** @param {Count} count */
  const rate = (count) => (sum(served, count) - sum(servedBefore, count)) / seconds;
  /** @param {Count} count */
  const calls = (count) => (sum(now.routes, count) - sum(before.routes, count)) / seconds;
  chart("requests", [
    series("all", "sent", rate("requests")),
    series("429", "would", rate("refused")),
    series("errors", "bad", rate("failed")),
  ]);
  chart("calls", [
    series("asked", "quiet", calls("asked")),
    series("sent", "sent", calls("sent")),
    series("saved", "saved", calls("saved")),
  ]);
  chart("latency", [
    series("p50", "sent", latency(served, servedBefore, 0.5)),
    series("p99", "would", latency(served, servedBefore, 0.99)),
  ]);
}

/** @param {Figures} now */
function showFanOut({ name, routes }) {
  const calls = routes.filter((route) => route.asked);
  const flows = [...new Set(calls.map((route) => route.service))].map((service) => {
    const own = calls.filter((route) => route.service === service);
    return {
      service: orOther(service),
      asked: sum(own, "asked"),
      sent: sum(own, "sent"),
      wouldSave: sum(own, "would_save"),
    };
  });
  fanOut(name || "this pod", flows.sort((a, b) => b.asked - a.asked).slice(0, MAX_SERVICES));
  const requests = sum(
    routes.filter((route) => route.is_inbound),
    "requests",
  );
  const each = `${amount(sum(calls, "asked") / requests)} calls asked for and ${amount(sum(calls, "sent") / requests)} sent for each request`;
  const more =
    flows.length > MAX_SERVICES
      ? `, to the busiest ${MAX_SERVICES} of ${flows.length} services`
      : "";
  say("fan-out-summary", `${requests ? each : "calls"} since the start${more}`);
}

/** @param {Figures} now @param {Figures} before */
function showTables(now, before) {
  const busiest = now.routes.toSorted(
    (a, b) => Number(b.is_inbound) - Number(a.is_inbound) || b.requests - a.requests,
  );
  table(
    "routes",
    [
      "To",
      "Route",
      "#A second",
      "#p99 ms",
      "#In all",
      "#Errors",
      "#429",
      "#Abandoned",
      "#Saved",
      "#Would save",
      "#Would be wrong",
    ],
    busiest.slice(0, MAX_ROWS).map((route) => {
      const old = before.routes.filter(
        (own) =>
          own.is_inbound === route.is_inbound &&
          own.service === route.service &&
          own.route === route.route,
      );
      return [
        route.is_inbound ? ["the app", "quiet"] : orOther(route.service),
        orOther(route.route),
        amount((route.requests - sum(old, "requests")) / (now.seconds - before.seconds)),
        amount(latency([route], old, 0.99)),
        amount(route.requests),
        [amount(route.failed), route.failed ? "bad" : "quiet"],
        [amount(route.refused), route.refused ? "would" : "quiet"],
        [amount(route.abandoned), route.abandoned ? "bad" : "quiet"],
        [route.saved ? percent(route.saved, route.asked, 1) : "", "saved"],
        [route.would_save ? percent(route.would_save, route.asked, 1) : "", "would"],
        [percent(route.would_be_wrong, route.compared, 2), route.would_be_wrong ? "bad" : ""],
      ];
    }),
    "No requests yet",
  );
  /** @param {Refusals} own @returns {[string, string]} */
  const refusals = (own) =>
    own.is_observed
      ? [`would refuse ${amount(own.refusals)}`, "would"]
      : [amount(own.refusals), ""];
  table(
    "limited",
    ["Caller", "Limit", "#Refused"],
    now.most_limited.map((own) => [own.name, own.limit, refusals(own)]),
    "Nobody has been limited",
  );
  table(
    "rules",
    ["Rule", "#Refused"],
    now.rules.map((own) => [`${own.kind} ${own.name}`, refusals(own)]),
    "",
  );
  const endpoints = Object.entries(now.endpoints).flatMap(([service, all]) =>
    all.map((own) => ({ service, ...own })),
  );
  /** A service's only endpoint is always used, so its health is not followed.
   * @param {Endpoint & { service: string }} own @returns {[string, string]} */
  const state = (own) =>
    now.endpoints[own.service].length === 1
      ? ["the only one", "quiet"]
      : own.is_out
        ? ["out", "bad"]
        : ["in use", "saved"];
  table(
    "endpoints",
    ["Service", "Address", "State", "#In flight", "#Latency ms"],
    endpoints
      .sort((a, b) => Number(b.is_out) - Number(a.is_out))
      .slice(0, MAX_ROWS)
      .map((own) => [
        own.service,
        own.address,
        state(own),
        amount(own.in_flight),
        own.latency === null ? "" : amount(1000 * own.latency),
      ]),
    "No service has endpoints of its own",
  );
}

/** @param {string | null} text */
function showProblem(text) {
  element("problem").hidden = !text;
  say("problem", text ?? "");
}

/** @param {string} path */
const ask = (path) => fetch(path, { signal: AbortSignal.timeout(5000) });

async function showFigures() {
  /** @type {Figures} */
  const now = await (await ask("status")).json();
  // After a restart, every count has started again.
  const before = last && last.seconds < now.seconds ? last : { ...now, seconds: 0, routes: [] };
  const state = now.is_draining ? "draining" : now.mode;
  document.title = `${now.name} · nearside`;
  say("name", now.name);
  say("mode", state);
  element("mode").className = `badge ${state}`;
  say("about", `version ${now.version}, up ${amount(Math.floor(now.seconds / 60))} min`);
  showProblem(
    now.reload_error &&
      `The last config was rejected, and the one before it is in force. ${now.reload_error}`,
  );
  showFanOut(now);
  showCharts(now, before);
  showTables(now, before);
  last = now;
}

async function showTexts() {
  const advice = await ask("advice");
  say("advice", advice.ok ? await advice.text() : (await advice.json()).detail);
  say("config", await (await ask("config")).text());
}

for (let turn = 0; ; turn += 1) {
  try {
    await showFigures();
    if (turn % 5 === 0) await showTexts();
  } catch {
    showProblem("The sidecar does not answer. These are its last figures.");
  }
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
