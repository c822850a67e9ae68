// Node's own servers and clients: `http1|http2 serve` or `http1|http2 call ADDRESS`.

import { once } from "node:events";
import http from "node:http";
import http2 from "node:http2";
import { text } from "node:stream/consumers";

const PATH = "/a%2Fb//c?x=%20";
const UPLOAD = "x".repeat(3_000_000);
// These name the way that a message took, not the message.
const OF_THE_HOP = /^(host|:authority|connection|keep-alive|date|nearside-peer)$/i;

function fields(raw) {
  const pairs = raw.flatMap((name, at) => (at % 2 ? [] : [[name, raw[at + 1]]]));
  return pairs.filter(([name]) => !OF_THE_HOP.test(name) && !name.startsWith(":"));
}

async function describe(request, response) {
  const { length } = await text(request);
  const { method, url, rawHeaders, rawTrailers } = request;
  response.setHeader("Set-Cookie", ["c=3", "a=1", "b=2"]);
  response.write(JSON.stringify([method, url, fields(rawHeaders), length, rawTrailers]));
  response.addTrailers({ "X-Took": "1" });
  response.end();
}

async function callHttp1(address) {
  const headers = { x_UNDER: "1", Expect: "100-continue" };
  const request = http.request(`http://${address}${PATH}`, { method: "POST", headers });
  await once(request, "continue");
  request.write(UPLOAD);
  request.addTrailers({ "X-Sum": "2" });
  request.end();
  const [response] = await once(request, "response");
  const body = await text(response);
  return [response.statusCode, fields(response.rawHeaders), body, response.rawTrailers];
}

async function callHttp2(address) {
  const session = http2.connect(`http://${address}`);
  const headers = { ":method": "POST", ":path": PATH, x_under: "1" };
  const stream = session.request(headers, { waitForTrailers: true });
  stream.on("wantTrailers", () => stream.sendTrailers({ "x-sum": "2" }));
  stream.end(UPLOAD);
  const [[head, , raw], [trailers], body] = await Promise.all([
    once(stream, "response"),
    once(stream, "trailers"),
    text(stream),
  ]);
  session.close();
  return [head[":status"], fields(raw), body, trailers];
}

const [version, role, address] = process.argv.slice(2);
if (role === "serve") {
  const server = { http1: http, http2 }[version].createServer(describe);
  server.listen(0, "127.0.0.1", () => console.log(String(server.address().port)));
} else {
  console.log(JSON.stringify(await { http1: callHttp1, http2: callHttp2 }[version](address)));
}
