// The status page of one sidecar.

import { amount, ask, chart, element, markStale, percent, poll } from "./draw.js";
import { reconcile, say, showProblems, table, write } from "./draw.js";
import { keyOf, milliseconds, orOther } from "./traffic.js";
import { showAdvice, showBackends, showReasons, showRoutes } from "./traffic.js";

/**
 * @typedef {import("./traffic.js").Traffic} Traffic
 * @typedef {import("./traffic.js").TrafficRow} TrafficRow
 * @typedef {import("./traffic.js").BackendRow} BackendRow
 * @typedef {{ address: string, is_out: boolean, is_down: boolean, in_flight: number, latency: number | null }} Endpoint
 * @typedef {{ name: string, limit: string, refusals: number, is_lower_bound: boolean, is_observed: boolean }} Offender
 * @typedef {{ kind: string, name: string, in_all: number, is_observed: boolean }} Rule
 * @typedef {object} Sidecar
 * @property {string} name
 * @property {string} version
 * @property {string} mode
 * @property {boolean} is_draining
 * @property {boolean} is_drained
 * @property {string} period
 * @property {number} seconds
 * @property {string | null} reload_error
 * @property {string | null} notice
 * @property {Offender[]} most_limited
 * @property {number} more_limited
 * @property {Record<string, Endpoint[]>} endpoints
 * @typedef {{ inbound: Traffic, outbound: Traffic, services: TrafficRow[], routes: TrafficRow[], backends: BackendRow[], rules: Rule[] }} Report
 * @typedef {{ sidecar: Sidecar, report: Report, meanings: Record<string, string> }} Status
 */

const CHARTS = ["requests", "calls", "latency"];
const MAX_BARS = 12;
const TEXTS_EVERY_MS = 5000;

const filter = /** @type {HTMLInputElement} */ (element("filter"));
/** @type {Status | undefined} */
let last;
let textsDue = 0;

/** @param {string[]} names */
const isWanted = (...names) => names.join(" ").toLowerCase().includes(filter.value.toLowerCase());

/** @param {Sidecar} sidecar */
function showHeader(sidecar) {
  const state = sidecar.is_drained ? "drained" : sidecar.is_draining ? "draining" : sidecar.mode;
  const minutes = amount(Math.floor(sidecar.seconds / 60));
  document.title = `${sidecar.name} · nearside`;
  say("name", sidecar.name);
  say("mode", state);
  element("mode").className = `badge ${state}`;
  say(
    "about",
    `version ${sidecar.version}; counts from the last ${minutes} min, since its start or a change of mode`,
  );
  const rejected = `The last config was rejected, and the one before it is in force. ${sidecar.reload_error}`;
  showProblems([sidecar.reload_error && rejected, sidecar.notice]);
}

/** @param {Report} report */
function showCharts({ inbound: { per_second: served }, outbound: { per_second: calls } }) {
  /** @param {string} name @param {string} style @param {number | undefined} value */
  const rate = (name, style, value) => ({ name, style, value: value ?? null });
  /** @param {string} name @param {string} style @param {import("./traffic.js").Quantile | undefined} own */
  const time = (name, style, own) => ({
    ...rate(name, style, own ? 1000 * own.seconds : undefined),
    text: milliseconds(own),
  });
  chart("requests", [
    rate("all", "sent", served?.requests),
    rate("refused", "would", served?.refused),
    rate("errors", "bad", served?.failed),
  ]);
  chart("calls", [
    rate("asked", "quiet", calls?.asked),
    rate("sent", "sent", calls?.sent),
    rate("saved", "saved", calls?.saved),
    rate("errors", "bad", calls?.failed),
  ]);
  chart("latency", [
    time("p50", "sent", served?.p50),
    time("p99", "would", served?.p99),
    time("calls' p99", "quiet", calls?.p99),
  ]);
}

/** A bar for each service: pale for what was asked, solid for what was sent. @param {Report} report */
function showFanOut({ services, inbound, outbound }) {
  const called = services.filter((own) => own.in_all.asked && isWanted(own.service));
  called.sort((a, b) => b.in_all.asked - a.in_all.asked);
  const most = Math.max(1, ...called.map(({ in_all }) => Math.max(in_all.asked, in_all.sent)));
  const template = /** @type {HTMLTemplateElement} */ (element("bar")).content.children[0];
  reconcile(
    element("fan-out"),
    called.slice(0, MAX_BARS).map((own) => ({ key: keyOf(own), ...own })),
    () => /** @type {HTMLElement} */ (template.cloneNode(true)),
    (bar, { service, in_all: own }) => {
      const [name, asked, sent, counts, saved, would, refused] = bar.querySelectorAll("span");
      write(name, orOther(service));
      asked.style.width = percent(own.asked / most);
      sent.style.width = percent(own.sent / most);
      write(counts, `${amount(own.asked)} asked, ${amount(own.sent)} sent`);
      write(saved, own.saved_share ? `${percent(own.saved_share)} saved` : "");
      write(
        would,
        own.would_save_share
          ? `${percent(own.would_save_share)} would be saved by the present policies`
          : "",
      );
      write(refused, own.refused ? `${amount(own.refused)} refused` : "");
    },
  );
  const [{ requests }, { asked, sent }] = [inbound.in_all, outbound.in_all];
  const each = `${amount(asked / requests)} calls asked for and ${amount(sent / requests)} sent for each request`;
  const cut =
    called.length > MAX_BARS ? `the busiest ${MAX_BARS} of ${called.length} services` : "";
  const parts = [asked ? (requests ? each : "") : "no calls yet", cut];
  say("fan-out-summary", parts.filter(Boolean).join("; "));
}

/** @param {Sidecar} sidecar @param {Rule[]} rules */
function showRefusals({ most_limited, more_limited }, rules) {
  /** @param {string} count @param {boolean} isObserved */
  const refused = (count, isObserved) =>
    isObserved ? { text: `would refuse ${count}`, style: "would" } : count;
  const caller = (/** @type {Offender} */ own, /** @type {number} */ at) => ({
    // Names are cut short, so two callers can have the same.
    key: JSON.stringify([
      own.limit,
      own.name,
      most_limited.slice(0, at).filter(({ name }) => name === own.name).length,
    ]),
    cells: [
      own.name,
      own.limit,
      refused(`${own.is_lower_bound ? "at least " : ""}${amount(own.refusals)}`, own.is_observed),
    ],
  });
  table(
    "limited",
    ["Caller", "Limit", "#Refused"],
    most_limited.map(caller),
    "Nobody has been limited",
  );
  say(
    "more-limited",
    more_limited ? `and ${amount(more_limited)} more who were refused no more often` : "",
  );
  const rule = (/** @type {Rule} */ own) => ({
    key: JSON.stringify([own.kind, own.name, own.is_observed]),
    cells: [`${own.kind} ${own.name}`, refused(amount(own.in_all), own.is_observed)],
  });
  table("rules", ["Rule", "#Refused"], rules.map(rule), "");
}

/** @param {Sidecar} sidecar */
function showEndpoints({ endpoints }) {
  /** @param {Endpoint} own */
  const trouble = (own) => (own.is_down ? "down" : own.is_out ? "out" : "");
  const rows = Object.entries(endpoints)
    .flatMap(([service, all]) => all.map((own) => ({ service, ...own })))
    .filter((own) => isWanted(own.service, own.address))
    .sort((a, b) => Number(!trouble(a)) - Number(!trouble(b)))
    .map((own) => ({
      key: `${own.service} ${own.address}`,
      cells: [
        own.service,
        own.address,
        trouble(own) ? { text: trouble(own), style: "bad" } : "in use",
        amount(own.in_flight),
        own.latency === null ? "" : amount(1000 * own.latency),
      ],
    }));
  const columns = ["Service", "Address", "State", "#In flight", "#Latency ms"];
  table("endpoints", columns, rows, "No service has endpoints of its own");
}

/** @param {Status} status */
function showLists({ sidecar, report, meanings }) {
  const routes = report.routes.filter((own) => isWanted(own.service, own.route));
  showFanOut(report);
  showRoutes(routes, filter.value ? "No route has that in its name" : "No requests yet");
  showBackends(report.backends.filter((own) => isWanted(own.service, own.backend)));
  showReasons(routes, meanings);
  showRefusals(sidecar, report.rules);
  showEndpoints(sidecar);
}

async function showTexts() {
  /** @type {import("./traffic.js").Advice} */
  const advice = await ask("advice?json");
  const shares = advice.savings;
  showAdvice(advice);
  element("savings").hidden = !shares;
  for (const [name, share] of Object.entries(shares ?? {})) say(`share-${name}`, percent(share));
  say("config", JSON.stringify(await ask("config"), null, 2));
}

/** @param {Status} status */
function show(status) {
  markStale(null);
  showHeader(status.sidecar);
  showCharts(status.report);
  showLists(status);
  if (performance.now() >= textsDue || status.sidecar.period !== last?.sidecar.period) {
    textsDue = performance.now() + TEXTS_EVERY_MS;
    // The next poll says so, if the sidecar has gone.
    showTexts().catch(() => {});
  }
  last = status;
}

filter.oninput = () => last && showLists(last);
await poll(
  () => ask("report"),
  show,
  (seconds) => {
    markStale("The sidecar does not answer.", seconds);
    for (const id of CHARTS) chart(id, null);
  },
);
