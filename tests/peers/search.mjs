// axios as a client of search.py: `ADDRESS BODY...`.

import axios from "axios";

const [address, ...bodies] = process.argv.slice(2);
for (const body of bodies) {
  const { data } = await axios.post(`http://${address}/products/_search`, JSON.parse(body));
  console.log(`${data.number} ${data.asked}`);
}
