// Node's own `fetch` as a client of search.py, through a proxy: `PROXY BODY...`.

import { ProxyAgent } from "undici";

const [proxy, ...bodies] = process.argv.slice(2);
const dispatcher = new ProxyAgent(`http://${proxy}`);
const headers = { "content-type": "application/json" };
for (const body of bodies) {
  const options = { method: "POST", headers, body, dispatcher };
  const answer = await (await fetch("http://app/products/_search", options)).json();
  console.log(`${answer.number} ${answer.asked}`);
}
await dispatcher.close();
