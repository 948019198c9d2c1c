// oidc.cjs NODE_MODULES PORT TTL: an authorization server for two clients, whose secret is in
// CLIENT_SECRET. It rotates refresh tokens, and prints a first one as if a user had consented.
const { createRequire } = require("node:module");

const [modules, port, ttl] = process.argv.slice(2);
const Provider = createRequire(`${modules}/`)("oidc-provider").default;

const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: ["basic", "post"].map((method) => ({
    client_id: `agent:${method}`,
    client_secret: process.env.CLIENT_SECRET,
    token_endpoint_auth_method: `client_secret_${method}`,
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
  const [accountId, clientId, scope] = ["user", "agent:basic", "read offline_access"];
  const grant = new provider.Grant({ accountId, clientId });
  grant.addOIDCScope(scope);
  const [grantId, client] = [await grant.save(), await provider.Client.find(clientId)];
  const gty = "authorization_code";
  const token = new provider.RefreshToken({ accountId, client, grantId, scope, gty });
  console.log(`refresh token: ${await token.save()};`);
});
