// Shows the rows of a report. Every rate and share in them was worked out by `report.rs`.

import { amount, element, percent, say, table } from "./draw.js";

/**
 * @typedef {{ seconds: number, is_over: boolean } | null} Quantile
 * @typedef {"requests" | "failed" | "abandoned" | "refused" | "asked" | "sent" | "saved" | "would_save"} Count
 * @typedef {"saved_share" | "would_save_share" | "wrong_share"} Share
 * @typedef {{ not_saved: Record<string, number>, p50: Quantile, p99: Quantile }} Details
 * @typedef {Record<Count, number> & Record<Share, number | null> & Details} Window
 * @typedef {{ in_all: Window, per_second: Window | null }} Traffic
 * @typedef {"mutual_tls" | "tls" | "plain" | "mixed" | null} Security
 * @typedef {{ sidecar: string, is_inbound: boolean, service: string, route: string }} Place
 * @typedef {Place & Traffic & { security: Security }} TrafficRow
 * @typedef {Record<"share" | "failing_share" | "failed_share", number | null>} BackendShares
 * @typedef {{ service: string, backend: string } & Traffic & BackendShares} BackendRow
 * @typedef {Record<"saved" | "would_save" | "advice_adds" | "total", number>} Savings
 * @typedef {{ text: string, savings?: Savings }} Advice
 */

/** @param {string} name */
export const orOther = (name) => name || "(other)";

/** @param {Place} row */
export const keyOf = (row) => JSON.stringify([row.sidecar, row.is_inbound, row.service, row.route]);

/** @param {Quantile | undefined} quantile */
export function milliseconds(quantile) {
  return quantile ? `${quantile.is_over ? "over " : ""}${amount(1000 * quantile.seconds)}` : "";
}

/** @param {Security} security */
export function securityCell(security) {
  const words = { mutual_tls: "mutual TLS", tls: "TLS", plain: "plain", mixed: "partly plain" };
  const isOpen = security === "plain" || security === "mixed";
  return { text: security ? words[security] : "unknown", style: isOpen ? "would" : "quiet" };
}

/** @param {number} count @param {string} style */
const counted = (count, style) => ({ text: amount(count), style: count ? style : "quiet" });

export const TRAFFIC_COLUMNS = [
  "#A second",
  "#p99 ms",
  "#In all",
  "#Errors",
  "#Refused",
  "#Abandoned",
  "#Saved",
  "#Would save",
  "#Would be wrong",
];

/** @param {Traffic} traffic */
export function trafficCells({ in_all, per_second }) {
  return [
    amount(per_second?.requests),
    milliseconds(per_second?.p99),
    amount(in_all.requests),
    counted(in_all.failed, "bad"),
    counted(in_all.refused, "would"),
    counted(in_all.abandoned, "bad"),
    { text: percent(in_all.saved_share), style: "saved" },
    { text: percent(in_all.would_save_share), style: "would" },
    { text: percent(in_all.wrong_share, 2), style: in_all.wrong_share ? "bad" : "" },
  ];
}

/** @param {TrafficRow[]} rows @param {string} otherwise */
export function showRoutes(rows, otherwise) {
  const row = (/** @type {TrafficRow} */ own) => ({
    key: keyOf(own),
    cells: [
      own.is_inbound ? { text: "the app", style: "quiet" } : orOther(own.service),
      orOther(own.route),
      ...trafficCells(own),
    ],
  });
  table("routes", ["To", "Route", ...TRAFFIC_COLUMNS], rows.map(row), otherwise);
}

/** @param {BackendRow[]} rows */
export function showBackends(rows) {
  /** @param {number | null} share */
  const failed = (share) => ({ text: percent(share, 1), style: share ? "bad" : "quiet" });
  const row = (/** @type {BackendRow} */ own) => ({
    key: JSON.stringify([own.service, own.backend]),
    cells: [
      own.service,
      own.backend,
      percent(own.share),
      amount(own.per_second?.requests),
      milliseconds(own.per_second?.p50),
      milliseconds(own.per_second?.p99),
      failed(own.failing_share),
      amount(own.in_all.requests),
      failed(own.failed_share),
    ],
  });
  const recent = ["#Share", "#Sent a second", "#p50 ms", "#p99 ms", "#Errors"];
  const columns = ["Service", "Backend", ...recent, "#Sent in all", "#Errors in all"];
  element("backends-section").hidden = !rows.length;
  table("backends", columns, rows.map(row), "");
}

/** @param {TrafficRow[]} rows @param {Record<string, string>} meanings */
export function showReasons(rows, meanings) {
  const reasons = rows.flatMap((row) =>
    Object.entries(row.in_all.not_saved).map(([reason, count]) => ({ row, reason, count })),
  );
  table(
    "reasons",
    ["To", "Route", "Reason", "#Calls", "Meaning"],
    reasons
      .sort((a, b) => b.count - a.count)
      .map(({ row, reason, count }) => ({
        key: keyOf(row) + reason,
        cells: [
          orOther(row.service),
          orOther(row.route),
          reason,
          amount(count),
          { text: meanings[reason.split(" ")[0]] ?? "", style: "quiet" },
        ],
      })),
    "No call has gone unsaved",
  );
}

/** @param {Advice} advice */
export function showAdvice({ text }) {
  say("advice", text);
  element("copy").onclick = async () => {
    await navigator.clipboard.writeText(text);
    say("copied", "Copied");
    setTimeout(() => say("copied", ""), 2000);
  };
}
