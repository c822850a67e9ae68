// Draws tables and pictures. Text only ever goes in as text, since callers choose some of it.

/** @typedef {{ name: string, style: string, values: number[] }} Series */
/** @typedef {{ service: string, asked: number, sent: number, wouldSave: number }} Flow */

export const POINTS = 60;

/** @param {string} id */
export function element(id) {
  const found = document.getElementById(id);
  if (!found) throw new Error(`no #${id}`);
  return found;
}

/** Leaves a selection alone when nothing has changed. @param {string} id @param {string} text */
export function say(id, text) {
  if (element(id).textContent !== text) element(id).textContent = text;
}

/** @param {number} value */
export function amount(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

/**
 * @param {string} id
 * @param {string[]} columns A leading `#` marks numbers.
 * @param {(string | [string, string])[][]} rows A cell is its text, or its text and its class.
 * @param {string} otherwise
 */
export function table(id, columns, rows, otherwise) {
  /** @param {string} tag @param {(string | [string, string])[]} cells */
  const row = (tag, cells) => {
    const made = document.createElement("tr");
    cells.forEach((content, at) => {
      const [text, style] = typeof content === "string" ? [content, ""] : content;
      const cell = made.appendChild(document.createElement(tag));
      cell.textContent = cell.title = text;
      cell.className = `${style} ${columns[at].startsWith("#") && rows.length ? "number" : ""}`;
    });
    return made;
  };
  const head = rows.length ? columns.map((name) => name.replace("#", "")) : [otherwise];
  element(id).replaceChildren(row("th", head), ...rows.map((cells) => row("td", cells)));
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {string} [text] */
function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.textContent = text;
  return made;
}

/** @param {string} id @param {number} width @param {number} height @param {Element[]} shapes */
function picture(id, width, height, shapes) {
  element(id).setAttribute("viewBox", `0 0 ${width} ${height}`);
  element(id).replaceChildren(...shapes);
}

/** @param {string} id @param {Series[]} all */
export function chart(id, all) {
  const [left, right, top, bottom] = [44, 356, 30, 122];
  const most = Math.max(1, ...all.flatMap(({ values }) => values));
  const step = 10 ** Math.floor(Math.log10(most));
  const ceiling = Math.ceil(most / step) * step;
  const shapes = [0, 0.5, 1].flatMap((part) => {
    const y = bottom - part * (bottom - top);
    return [
      shape("line", { x1: left, x2: right, y1: y, y2: y, class: "grid" }),
      shape(
        "text",
        { x: left - 6, y: y + 4, "text-anchor": "end", class: "quiet" },
        amount(part * ceiling),
      ),
    ];
  });
  all.forEach(({ name, style, values }, order) => {
    const points = values.map((value, at) => [
      right - ((values.length - 1 - at) * (right - left)) / (POINTS - 1),
      bottom - (value / ceiling) * (bottom - top),
    ]);
    shapes.push(
      shape("polyline", { points: points.join(" "), class: style }),
      shape(
        "text",
        { x: order * 120, y: 12, class: style },
        `${name} ${amount(values.at(-1) ?? 0)}`,
      ),
    );
  });
  shapes.push(shape("text", { x: left, y: bottom + 16, class: "quiet" }, "a minute ago"));
  picture(id, 360, 142, shapes);
}

/** A band to each service: pale for what was asked, solid for what was sent. @param {string} pod @param {Flow[]} flows */
export function fanOut(pod, flows) {
  const [row, start, end] = [44, 190, 600];
  const height = Math.max(flows.length, 2) * row;
  const most = Math.max(1, ...flows.map(({ asked }) => asked));
  /** @param {string} text @param {number} length */
  const cut = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
  const shapes = flows.flatMap(({ service, asked, sent, wouldSave }, at) => {
    const y = ((at + 0.5) * height) / flows.length;
    const from = height / 2 + (y - height / 2) / Math.max(flows.length, 2);
    const d = `M${start},${from} C${(start + end) / 2},${from} ${(start + end) / 2},${y} ${end},${y}`;
    /** @param {number} calls @param {string} style */
    const band = (calls, style) =>
      shape("path", { d, "stroke-width": calls && Math.max(1, (26 * calls) / most), class: style });
    const [spared, style, words] = wouldSave
      ? [wouldSave, "would", "would be saved"]
      : [asked - sent, "saved", "saved"];
    return [
      band(asked, "sent pale"),
      band(sent, "sent"),
      shape("rect", { x: end, y: y - 16, width: 190, height: 32, rx: 6 }),
      shape("text", { x: end + 10, y: y + 4 }, cut(service, 24)),
      shape("text", { x: end + 204, y: y + 4 }, `${amount(asked)} asked, ${amount(sent)} sent`),
      shape(
        "text",
        { x: 1160, y: y + 4, "text-anchor": "end", class: style },
        spared > 0 ? `${Math.floor((100 * spared) / asked)}% ${words}` : "",
      ),
    ];
  });
  shapes.push(
    shape("rect", { x: 1, y: height / 2 - 36, width: start, height: 72, rx: 6 }),
    shape(
      "text",
      { x: start / 2, y: height / 2 + 4, "text-anchor": "middle", "font-weight": 700 },
      cut(pod, 22),
    ),
  );
  if (!flows.length)
    shapes.push(
      shape("text", { x: start + 20, y: height / 2 + 4, class: "quiet" }, "No calls yet"),
    );
  picture("fan-out", 1164, height, shapes);
}
