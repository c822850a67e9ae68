// shop.py's server and client, in grpc-js: `serve` or `call ADDRESS`.

import grpc from "@grpc/grpc-js";

const PATIENCE = 30;
const PADDING = " ".repeat(2000);
const [encode, decode] = [(text) => Buffer.from(text), (bytes) => bytes.toString()];

const seen = new Map();
const gates = new Map();

function counted(request) {
  seen.set(request, (seen.get(request) ?? 0) + 1);
  return `${request}#${seen.get(request)}`;
}

function gate(name) {
  if (!gates.has(name)) {
    let open;
    const opened = new Promise((resolve) => (open = resolve));
    gates.set(name, { open, opened });
  }
  return gates.get(name);
}

async function get({ request }, respond) {
  const answer = counted(request);
  const metadata = new grpc.Metadata();
  metadata.set("shelf", "top");
  metadata.set("sum-bin", Buffer.from([0, 255]));
  if (request === "absent") {
    return respond({ code: grpc.status.NOT_FOUND, details: `100% ${answer}`, metadata });
  }
  if (["shaky#1", "shaky#2"].includes(answer)) return respond({ code: grpc.status.UNAVAILABLE });
  if (request === "slow") {
    gate("arrived").open("");
    await gate("slow").opened;
  }
  respond(null, answer, metadata);
}

async function list(rpc) {
  const first = counted(rpc.request);
  rpc.write(first);
  await gate(first).opened;
  rpc.write("end");
  rpc.end();
}

function chat(rpc) {
  rpc.on("data", (word) => rpc.write(counted(word))).on("end", () => rpc.end());
}

function serve() {
  const server = new grpc.Server();
  const add = (path, type, handler) => server.register(path, handler, encode, decode, type);
  add("/Shop/Get", "unary", get);
  add("/Shop/Rename", "unary", ({ request }, respond) => respond(null, counted(request)));
  add("/Shop/List", "serverStream", list);
  add("/Shop/Chat", "bidi", chat);
  add("/Gate/Open", "unary", ({ request }, respond) => {
    gate(request).open("");
    respond(null, "");
  });
  add("/Gate/Await", "unary", async ({ request }, respond) => {
    respond(null, await gate(request).opened);
  });
  server.bindAsync("127.0.0.1:0", grpc.ServerCredentials.createInsecure(), (_, port) =>
    console.log(String(port)),
  );
}

const within = (seconds) => ({ deadline: Date.now() + 1000 * seconds });

function unary(client, path, message, seconds = PATIENCE) {
  return new Promise((resolve) => {
    let answer;
    const keep = (_, value) => (answer = value);
    client
      .makeUnaryRequest(path, encode, decode, message, within(seconds), keep)
      .on("status", (status) => resolve({ ...status, name: grpc.status[status.code], answer }));
  });
}

async function ask(client, message, seconds) {
  const { answer, name, details, metadata } = await unary(client, "/Shop/Get", message, seconds);
  const text = answer?.replace(PADDING, "+") ?? `${name} ${details}`;
  return `${text} ${metadata.get("shelf")} ${metadata.get("sum-bin")[0]?.toString("hex")}`;
}

async function outlast(client) {
  const short = unary(client, "/Shop/Get", "slow", 1);
  await Promise.race([short, unary(client, "/Gate/Await", "arrived")]);
  const long = unary(client, "/Shop/Get", "slow");
  console.log("short:", (await short).name);
  await unary(client, "/Gate/Open", "slow");
  const { answer, name } = await long;
  console.log("long:", answer ?? name);
}

async function stream(client) {
  const items = [];
  const options = within(PATIENCE);
  const listing = client.makeServerStreamRequest("/Shop/List", encode, decode, "list", options);
  for await (const item of listing) {
    if (items.push(item) === 1) await unary(client, "/Gate/Open", item);
  }
  console.log("list:", ...items);

  const heard = [];
  const rpc = client.makeBidiStreamRequest("/Shop/Chat", encode, decode, options);
  rpc.write("one");
  for await (const answer of rpc) {
    if (heard.push(answer) === 1) rpc.write("two");
    else rpc.end();
  }
  console.log("chat:", ...heard);
}

async function call(address) {
  const connect = (options) => new grpc.Client(address, grpc.credentials.createInsecure(), options);
  const client = connect();
  console.log("first:", await ask(client, "tea"));
  console.log("repeat:", await ask(client, "tea"));
  console.log("other deadline:", await ask(client, "tea", 2 * PATIENCE));
  console.log("other message:", await ask(client, "jam"));
  await unary(client, "/Shop/Rename", "rename");
  const { gzip } = grpc.compressionAlgorithms;
  for (let round = 0; round < 2; round++) {
    console.log("after a write:", await ask(client, "tea"));
    console.log("absent:", await ask(client, "absent"));
    // A client stops compressing once it meets the spaces in grpcio's `grpc-accept-encoding`.
    const zipping = connect({ "grpc.default_compression_algorithm": gzip });
    console.log("gzip:", await ask(zipping, `big${PADDING}`));
    await stream(client);
  }
  await outlast(client);
}

async function retry(address) {
  const retryPolicy = {
    maxAttempts: 3,
    initialBackoff: "0.01s",
    maxBackoff: "0.01s",
    backoffMultiplier: 1,
    retryableStatusCodes: ["UNAVAILABLE"],
  };
  const config = { methodConfig: [{ name: [{ service: "Shop" }], retryPolicy }] };
  const options = { "grpc.service_config": JSON.stringify(config) };
  const client = new grpc.Client(address, grpc.credentials.createInsecure(), options);
  console.log(await ask(client, "shaky"), await ask(client, "shaky"));
}

const [role, address] = process.argv.slice(2);
await { serve, call, retry }[role](address);
