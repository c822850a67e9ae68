// A server that floods on WebSocket, SSE and Socket.IO, and clients that print what they got.
import { createServer } from "node:http";

import { launch } from "./chromium.mjs";

const [role, address] = process.argv.slice(2);
const flood = [...Array(100).keys()].map((at) => ["update", at + 1]).concat([["done", 101]]);

async function serve() {
  const [{ WebSocketServer }, { Server }] = [await import("ws"), await import("socket.io")];
  const server = createServer((request, response) => {
    if (request.url !== "/events") return response.end("<!doctype html>");
    response.writeHead(200, { "content-type": "text/event-stream" });
    for (const [type, n] of flood) response.write(`id: ${n}\nevent: ${type}\ndata: {"n":${n}}\n\n`);
  });
  const sockets = new WebSocketServer({ noServer: true, perMessageDeflate: true });
  server.on("upgrade", (request, socket, head) => {
    if (request.url !== "/socket") return;
    sockets.handleUpgrade(request, socket, head, (client) => {
      for (const [type, n] of flood) client.send(JSON.stringify({ type, n }));
    });
  });
  const io = new Server(server, { destroyUpgrade: false, pingInterval: 200 });
  io.of("/deals").on("connection", (client) =>
    client.on("start", (acknowledge) => {
      for (const [type, n] of flood) client.emit(type, { n });
      client.emit("file", Buffer.from("abc"));
      acknowledge("thanks");
    }),
  );
  server.listen(0, "127.0.0.1", () => console.log(server.address().port));
}

// Also runs in the page, so it uses nothing from outside itself.
function collect(subscribe) {
  return new Promise((resolve) => {
    const seen = [];
    subscribe((type, { n, dropped }) => {
      seen.push(type === "done" ? type : `${type} ${n ?? dropped}`);
      if (type === "resync") resolve(seen);
    });
  });
}

const clients = {
  async ws() {
    const socket = new (await import("ws")).WebSocket(`ws://${address}/socket`);
    const seen = await collect((hear) =>
      socket.on("message", (text) => hear(JSON.parse(text).type, JSON.parse(text))),
    );
    return { seen, extensions: socket.extensions };
  },

  async socketio() {
    const socket = (await import("socket.io-client")).io(`http://${address}/deals`);
    await new Promise((resolve) => socket.io.on("open", () => socket.io.engine.on("upgrade", resolve)));
    const file = new Promise((resolve) => socket.on("file", resolve));
    const seen = collect((hear) => socket.onAny((type, data) => type !== "file" && hear(type, data)));
    const ack = await socket.emitWithAck("start");
    return { seen: await seen, ack, file: `${await file}`, transport: socket.io.engine.transport.name };
  },

  async browser() {
    const browser = await launch();
    const page = await browser.newPage();
    await page.goto(`http://${address}/`);
    await page.addScriptTag({ content: collect.toString() });
    const result = await page.evaluate(async () => {
      let lastEventId;
      const socket = collect((hear) => {
        new WebSocket(`ws://${location.host}/socket`).onmessage = ({ data }) =>
          hear(JSON.parse(data).type, JSON.parse(data));
      });
      const source = collect((hear) => {
        const events = new EventSource("/events");
        for (const type of ["update", "done", "resync"]) {
          events.addEventListener(type, (event) => {
            lastEventId = event.lastEventId;
            hear(type, JSON.parse(event.data));
          });
        }
      });
      return { socket: await socket, source: await source, lastEventId };
    });
    await browser.close();
    return result;
  },
};

if (role === "serve") {
  await serve();
} else {
  console.log(JSON.stringify(await clients[role]()));
  process.exit(0);
}
