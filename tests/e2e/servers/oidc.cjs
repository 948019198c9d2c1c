// oidc.cjs NODE_MODULES PORT TTL: an authorization server for two clients, whose secret is in
// CLIENT_SECRET, and for a third if CLIENT_PUBLIC_KEY names a PEM file. It rotates refresh tokens,
// and prints a first one for each of two users, as if they had consented.
const { createPublicKey } = require("node:crypto");
const { readFileSync } = require("node:fs");
const { createRequire } = require("node:module");

const [modules, port, ttl] = process.argv.slice(2);
const Provider = createRequire(`${modules}/`)("oidc-provider").default;

const clients = ["basic", "post"].map((method) => ({
  client_id: `agent:${method}`,
  client_secret: process.env.CLIENT_SECRET,
  token_endpoint_auth_method: `client_secret_${method}`,
}));
const publicKey = process.env.CLIENT_PUBLIC_KEY;
if (publicKey) {
  clients.push({
    client_id: "agent:key",
    token_endpoint_auth_method: "private_key_jwt",
    jwks: { keys: [createPublicKey(readFileSync(publicKey)).export({ format: "jwk" })] },
  });
}

const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: clients.map((client) => ({
    ...client,
    grant_types: ["client_credentials", "refresh_token"],
    response_types: [],
    scope: "read write offline_access",
  })),
  scopes: ["read", "write", "offline_access"],
  features: {
    clientCredentials: { enabled: true },
    devInteractions: { enabled: false },
    introspection: { enabled: true },
    revocation: { enabled: true },
  },
  findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId }) }),
  rotateRefreshToken: true,
  clockTolerance: 0,
  ttl: { AccessToken: +ttl, ClientCredentials: +ttl, Grant: 3600, RefreshToken: 3600 },
});
provider.on("grant.error", (_, error) => console.log(`refused: ${error.error_detail}`));
provider.on("refresh_token.consumed", () => console.log("rotated"));

provider.listen(+port, "127.0.0.1", async () => {
  const [clientId, scope] = [publicKey ? "agent:key" : "agent:basic", "read offline_access"];
  const tokens = {};
  for (const accountId of ["alice", "bob"]) {
    const grant = new provider.Grant({ accountId, clientId });
    grant.addOIDCScope(scope);
    const [grantId, client] = [await grant.save(), await provider.Client.find(clientId)];
    const gty = "authorization_code";
    const token = new provider.RefreshToken({ accountId, client, grantId, scope, gty });
    tokens[accountId] = await token.save();
  }
  console.log(`refresh tokens: ${JSON.stringify(tokens)};`);
});
