import { execFileSync } from "node:child_process";

export async function launch() {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
  return (await import("playwright-core")).chromium.launch({ executablePath });
}
