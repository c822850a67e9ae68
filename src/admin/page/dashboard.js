// The dashboard: the call graph of many sidecars, and the details of one edge.

import { amount, ask, element, markStale, percent, poll, say, showProblems } from "./draw.js";
import { table } from "./draw.js";
import { drawGraph } from "./graph.js";
import { keyOf, milliseconds, orOther, securityCell } from "./traffic.js";
import { showAdvice, showBackends, showReasons, showRoutes } from "./traffic.js";

/**
 * @typedef {import("./graph.js").Edge} Edge
 * @typedef {object} Mesh
 * @property {string} title
 * @property {number} sidecars
 * @property {{ sidecar: string, reason: string }[]} gaps
 * @property {number} age
 * @property {string | null} failure
 * @property {import("./traffic.js").Traffic} calls
 * @property {import("./graph.js").Graph} graph
 * @property {import("./traffic.js").TrafficRow[]} routes
 * @property {import("./traffic.js").BackendRow[]} backends
 * @property {Record<string, string>} meanings
 */

const MAX_GAPS_SHOWN = 8;
/** A look at a large mesh takes seconds. */
const LIVE_SECONDS = 15;
const EDGE_COLUMNS = [
  "From",
  "To",
  "#Asked",
  "#Sent",
  "#Saved",
  "#Would save",
  "#Errors",
  "#Refused",
  "#A second",
  "#p99 ms",
  "TLS",
];

const filter = /** @type {HTMLInputElement} */ (element("filter"));
/** @type {Edge | undefined} */
let chosen;
let age = 0;

function query() {
  const edge = chosen ? { from: chosen.sidecar, service: chosen.service } : undefined;
  return new URLSearchParams({ filter: filter.value, ...edge }).toString();
}

/** An answer to what the reader no longer asks is dropped. @returns {Promise<Mesh>} */
async function askMesh() {
  const asked = query();
  const mesh = await ask(`mesh?${asked}`, 10);
  return asked === query() ? mesh : askMesh();
}

/** The next poll says so, if the command has ended. */
const refresh = () => askMesh().then(show, () => {});

/** @param {Edge} edge */
async function choose(edge) {
  chosen = edge;
  say("edge-name", `${edge.from} → ${orOther(edge.service)}`);
  showAdvice({ text: "Asking the sidecars…" });
  await refresh();
  element("edge").hidden = false;
  element("edge-name").focus();
  const path = `advice?${new URLSearchParams({ service: edge.service })}`;
  const advice = await ask(path, 120).catch(() => ({ text: "The advice did not come." }));
  if (chosen === edge) showAdvice(advice);
}

/** @param {string} name */
function focusOn(name) {
  filter.value = filter.value === name ? "" : name;
  refresh();
}

/** @param {Edge} edge */
function edgeRow(edge) {
  const { in_all, per_second } = edge;
  return {
    key: keyOf(edge),
    cells: [
      edge.from,
      { text: edge.service || edge.to, press: () => choose(edge) },
      amount(in_all.asked),
      amount(in_all.sent),
      { text: percent(in_all.saved_share), style: "saved" },
      { text: percent(in_all.would_save_share), style: "would" },
      { text: amount(in_all.failed), style: in_all.failed ? "bad" : "quiet" },
      { text: amount(in_all.refused), style: in_all.refused ? "would" : "quiet" },
      amount(per_second?.asked),
      milliseconds(per_second?.p99),
      securityCell(edge.security),
    ],
  };
}

/** @param {Mesh} mesh */
function show(mesh) {
  const { graph, gaps, calls } = mesh;
  age = mesh.age;
  markStale(mesh.failure ?? (age > LIVE_SECONDS ? "The sidecars are being asked." : null), age);
  document.title = `${mesh.title || "dashboard"} · nearside`;
  say("name", mesh.title);
  const saved = `${percent(calls.in_all.saved_share ?? 0)} saved`;
  const counts = `${amount(calls.in_all.asked)} calls asked for, ${amount(calls.in_all.sent)} sent`;
  say("about", `${amount(mesh.sidecars)} sidecars; ${counts}, ${saved}`);
  showProblems([
    ...gaps.slice(0, MAX_GAPS_SHOWN).map((gap) => `Incomplete: ${gap.sidecar}: ${gap.reason}`),
    gaps.length > MAX_GAPS_SHOWN ? `and ${gaps.length - MAX_GAPS_SHOWN} more` : null,
  ]);
  const hidden = graph.hidden ? `; the filter hides ${amount(graph.hidden)}` : "";
  say("graph-summary", `${graph.nodes.length} services and ${graph.edges.length} edges${hidden}`);
  drawGraph(graph, chosen, choose, focusOn);
  table("edges", EDGE_COLUMNS, graph.edges.map(edgeRow), "No calls yet");
  showRoutes(mesh.routes, "This edge has gone");
  showBackends(mesh.backends);
  showReasons(mesh.routes, mesh.meanings);
}

filter.oninput = refresh;
await poll(askMesh, show, (seconds) => markStale("`nearside dashboard` has ended.", age + seconds));
