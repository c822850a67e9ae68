// Apollo Server and Apollo Client: `serve [as-shipped|steady]`, `call ADDRESS text|hash|hash-by-get`
// or `browse ADDRESS`.
// An answer says how often the server has resolved its field with those arguments, as in `tea#2`.
// A steady server is as shipped too, and does not count.

import { createHash } from "node:crypto";

const typeDefs = `
  type Query { item(name: String!): String, broken: String }
  type Mutation { rename: String }`;

async function serve(kind) {
  const { ApolloServer } = await import("@apollo/server");
  const { startStandaloneServer } = await import("@apollo/server/standalone");
  const off = await import("@apollo/server/plugin/disabled");
  const seen = {};
  const counted = (name) =>
    kind === "steady" ? name : `${name}#${(seen[name] = (seen[name] ?? 0) + 1)}`;
  const resolvers = {
    Query: { item: (_, { name }) => counted(name), broken: () => new Error(counted("broken")) },
    Mutation: { rename: () => counted("rename") },
  };
  const plugins = [off.ApolloServerPluginUsageReportingDisabled()];
  // This plugin says `no-store` of every answer whose fields have no `@cacheControl`.
  if (!kind) plugins.push(off.ApolloServerPluginCacheControlDisabled());
  const server = new ApolloServer({ typeDefs, resolvers, plugins });
  const { url } = await startStandaloneServer(server, { listen: { host: "127.0.0.1", port: 0 } });
  console.log(new URL(url).port);
}

async function connect(address, form) {
  const { ApolloClient, HttpLink, InMemoryCache, gql } = await import("@apollo/client");
  const { PersistedQueryLink } = await import("@apollo/client/link/persisted-queries");
  const http = new HttpLink({ uri: `http://${address}/graphql` });
  const persisted = new PersistedQueryLink({
    sha256: (text) => createHash("sha256").update(text).digest("hex"),
    useGETForHashedQueries: form === "hash-by-get",
  });
  const link = form === "text" ? http : persisted.concat(http);
  const client = new ApolloClient({ link, cache: new InMemoryCache() });
  const options = { fetchPolicy: "no-cache", errorPolicy: "all" };
  const told = ({ data, error }) => error?.message ?? Object.values(data)[0];
  const query = async (text, variables) =>
    told(await client.query({ query: gql(text), variables, ...options }));
  const item = (name) => query("query Item($name: String!) { item(name: $name) }", { name });
  const broken = () => query("query Broken { broken }");
  const rename = async () =>
    told(await client.mutate({ mutation: gql("mutation Rename { rename }"), ...options }));
  return { item, broken, rename };
}

async function browse(address) {
  const { item } = await connect(address, "hash");
  let right = 0;
  for (let page = 0; page < 100; page++) right += (await item(`${page % 5}`)) === `${page % 5}`;
  console.log(`${right} right`);
}

async function call(address, form) {
  const { item, broken, rename } = await connect(address, form);
  // The first use of a hash is refused, and is sent again with its text.
  console.log("first:", await item("new"), await broken(), await rename());
  console.log("queries:", await item("tea"), await item("jam"), await item("tea"));
  console.log("errors:", await broken(), await broken(), await item("tea"));
  console.log("mutations:", await rename(), await rename());
  console.log("after them:", await item("tea"), await item("tea"));
}

const [role, ...rest] = process.argv.slice(2);
await { serve, call, browse }[role](...rest);
