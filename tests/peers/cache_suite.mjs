// Runs the npm package http-cache-tests: `serve` is its origin, and `run URL` scores a cache.
import http from "node:http";
import os from "node:os";
import { createRequire } from "node:module";

const [command, url] = process.argv.slice(2);
const suite = (file) => import(`http-cache-tests/${file}`);

if (command === "serve") {
  // The package would listen on every address, and announce it in a sentence.
  const listen = http.Server.prototype.listen;
  http.Server.prototype.listen = function () {
    this.removeAllListeners("listening");
    return listen.call(this, 0, "127.0.0.1", () => console.log(this.address().port));
  };
  Object.assign(process.env, {
    npm_config_protocol: "http",
    npm_config_port: "0",
    npm_config_pidfile: os.devNull,
  });
  await suite("server/server.mjs");
} else {
  const fetch = createRequire(import.meta.resolve("http-cache-tests/cli.mjs"))("node-fetch");
  const groups = (await suite("tests/index.mjs")).default;
  const tests = groups.flatMap((group) => group.tests).filter((test) => !test.browser_only);
  const writes = (test) => test.requests.some((own) => !["GET", "HEAD", undefined].includes(own.request_method));
  let results;
  // A write may by chance outdate another path too, so tests that write run one at a time.
  for (const [areWriters, atOnce] of [[false, 100], [true, 1]]) {
    // A runner remembers its tests, so each part imports its own.
    const runner = await import(`${import.meta.resolve("http-cache-tests/client/runner.mjs")}?${atOnce}`);
    await runner.runTests([{ tests: tests.filter((test) => writes(test) === areWriters) }], fetch, false, url, atOnce);
    results = runner.getResults();
  }
  const whyFailed = (test) => {
    const needed = (test.depends_on ?? []).map((id) => tests.find((other) => other.id === id));
    const unmet = needed.find(whyFailed);
    if (unmet) return `depends on ${unmet.id}`;
    return results[test.id] === true ? null : String(results[test.id]);
  };
  const score = (kind) => {
    const own = tests.filter((test) => (test.kind ?? "required") === kind);
    const failed = own.map((test) => [test.id, whyFailed(test)]).filter(([, why]) => why);
    return { total: own.length, passed: own.length - failed.length, failed: Object.fromEntries(failed) };
  };
  console.log(JSON.stringify({ required: score("required"), optimal: score("optimal") }));
}
