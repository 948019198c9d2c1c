// oidc_login.cjs NODE_MODULES PORT CERT KEY TTL: an authorization server over HTTPS, with login
// pages, device codes and client registration. The client `fixed` has the secret in CLIENT_SECRET.
const { readFileSync } = require("node:fs");
const { createServer } = require("node:https");
const { createRequire } = require("node:module");

const [modules, port, cert, key, ttl] = process.argv.slice(2);
const Provider = createRequire(`${modules}/`)("oidc-provider").default;

const provider = new Provider(`https://127.0.0.1:${port}`, {
  clients: [
    {
      client_id: "fixed",
      client_secret: process.env.CLIENT_SECRET,
      application_type: "native",
      grant_types: ["authorization_code", "refresh_token"],
      redirect_uris: ["http://127.0.0.1/callback"],
    },
  ],
  features: {
    deviceFlow: { enabled: true },
    introspection: { enabled: true, allowedPolicy: () => true },
    registration: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_, audience) => ({ audience, scope: "notes", accessTokenTTL: +ttl }),
    },
  },
  findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId }) }),
  rotateRefreshToken: true,
  clockTolerance: 0,
  ttl: { AccessToken: +ttl, Grant: 3600, Interaction: 600, RefreshToken: 3600, Session: 3600 },
});
provider.on("grant.error", (_, error) => console.log(`refused: ${error.error_detail}`));
provider.on("access_token.saved", (token) => console.log(`access token ${token.jti};`));
provider.on("refresh_token.saved", (token) => console.log(`refresh token ${token.jti};`));
provider.on("grant.revoked", () => console.log("grant revoked"));
// SIGUSR2 stands for a user who withdraws consent.
const grants = new Set();
provider.on("grant.saved", (grant) => grants.add(grant));
process.on("SIGUSR2", () => grants.forEach((grant) => grant.destroy()));

const tls = { cert: readFileSync(cert), key: readFileSync(key) };
createServer(tls, provider.callback()).listen(+port, "127.0.0.1", () => console.log("listening"));
