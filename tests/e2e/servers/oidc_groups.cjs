// oidc_groups.cjs NODE_MODULES PORT CERT KEY CONSOLE_URL: an OpenID Connect issuer for operators.
// An account such as `payments-lead` is in the group `payments`.
const { readFileSync } = require("node:fs");
const { createServer } = require("node:https");
const { createRequire } = require("node:module");

const [modules, port, cert, key, consoleUrl] = process.argv.slice(2);
const Provider = createRequire(`${modules}/`)("oidc-provider").default;

const provider = new Provider(`https://localhost:${port}`, {
  clients: [
    {
      client_id: "gateway",
      client_secret: process.env.CLIENT_SECRET,
      application_type: "native",
      redirect_uris: [consoleUrl, "http://127.0.0.1/callback"],
    },
  ],
  claims: { openid: ["sub"], profile: ["groups"], email: ["email"] },
  conformIdTokenClaims: false,
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, groups: [sub.split("-")[0]] }) }),
});
// Its login pages would load a font from elsewhere.
provider.use(async (context, next) => {
  await next();
  if (typeof context.body === "string") context.body = context.body.replace(/@import url\(.*?\);/, "");
});

const tls = { cert: readFileSync(cert), key: readFileSync(key) };
const serve = provider.callback();
createServer(tls, (request, response) => (request.url === "/favicon.ico" ? response.end() : serve(request, response)))
  .listen(+port, "127.0.0.1", () => console.log("listening"));
