// Opens a sidecar's status page, saves light.png and dark.png, and prints what it saw.
// Usage: node status_page.mjs ADMIN DIRECTORY [SECONDS]

import { launch } from "./chromium.mjs";

const [admin, directory, seconds = 0] = process.argv.slice(2);
const browser = await launch();
const page = await browser.newPage({ viewport: { width: 1240, height: 900 } });
const seen = { requests: [], errors: [] };
page.on("request", (request) => seen.requests.push(request.url()));
page.on("pageerror", (error) => seen.errors.push(error.message));
page.on("console", (message) => message.type() === "error" && seen.errors.push(message.text()));

await page.goto(`http://${admin}/`);
await page.locator("#config:not(:empty)").waitFor({ state: "attached" });
await page.waitForTimeout(1000 * seconds);
for (const colorScheme of ["light", "dark"]) {
  await page.emulateMedia({ colorScheme });
  seen[colorScheme] = await page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  await page.screenshot({ path: `${directory}/${colorScheme}.png`, fullPage: true });
}
const contents = await page.evaluate(() => ({
  title: document.title,
  injected: document.querySelectorAll("body img, body b, body script").length,
  text: Object.fromEntries([...document.querySelectorAll("[id]")].map((one) => [one.id, one.textContent])),
}));
console.log(JSON.stringify({ ...seen, ...contents }));
await browser.close();
