// A person at the console, in Chromium: node operator.cjs NODE_MODULES SCENE URL [TOKEN...]
// Screenshots go to the working folder.

const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");

const [modules, scene, url, ...tokens] = process.argv.slice(2);
const { chromium } = require(`${modules}/playwright-core`);

const button = (parent, name) => parent.getByRole("button", { name, exact: true });
const visit = (page, name) => page.getByRole("navigation").getByRole("link", { name }).click();
const rowWith = (page, hasText) => page.getByRole("row").filter({ hasText }).first();

async function signIn(page, token) {
  await page.getByLabel("Token").fill(token);
  await page.keyboard.press("Enter");
}

async function shift(page) {
  const [viewer, admin] = tokens;
  await signIn(page, "not-a-token");
  await page.getByText("not an operator's token").waitFor();
  await signIn(page, viewer);
  await page.getByText("No requests yet").waitFor();
  console.log("watching");

  await rowWith(page, "/v1/admin").getByText("Refused").waitFor();
  await rowWith(page, "&lt;b&gt;'onerror='alert(1)").waitFor();
  assert.equal(await page.locator("main img").count(), 0);
  await page.locator("#hosts").getByText("api.corp.test").waitFor();
  await page.keyboard.press("/");
  await page.keyboard.type("no-admin");
  assert.equal(await page.locator("#requests tr").count(), 1);

  await visit(page, "Approvals");
  assert.ok(await button(page, "Approve once").isDisabled());
  await button(page, "Sign out").click();
  await signIn(page, admin);

  await page.setViewportSize({ width: 375, height: 720 });
  const body = await page.locator("article pre").textContent();
  assert.ok(body.includes('"to": "<b>U+202Eevil</b>"'), body);
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
  await page.screenshot({ path: "approval.png" });
  await button(page, "Approve once").press("Enter");

  await page.locator("article", { hasText: "too-much" }).getByText("Reject…").click();
  await page.keyboard.type("ask your lead");
  await button(page.getByRole("dialog"), "Reject").click();
  await page.locator("article", { hasText: "many" }).getByText("Grant for a time…").click();
  await button(page.getByRole("dialog"), "Grant").click();
  await page.setViewportSize({ width: 1280, height: 800 });

  await visit(page, "Secrets");
  await rowWith(page, "key").getByText("Ready").waitFor();
  await visit(page, "Explain");
  await page.getByRole("option", { name: "agent" }).waitFor({ state: "attached" });
  await page.getByLabel("URL").fill("https://api.corp.test/v1/admin");
  await page.keyboard.press("Enter");
  await page.locator("#explanation").getByText("Admins only").waitFor();

  await visit(page, "Sandboxes");
  await rowWith(page, "job").getByText("3 of 10").waitFor();
  await button(page, "Revoke…").click();
  await button(page.getByRole("dialog"), "Revoke").click();
  // A revoked issued token cannot be reinstated, so its sandbox is removed.
  await page.getByText("No sandboxes yet").waitFor();
}

async function demo(page) {
  await rowWith(page, "Allowed").waitFor();
  assert.ok(!page.url().includes("token"));
  await page.screenshot({ path: "traffic.png" });
  await visit(page, "Approvals");
  await button(page, "Approve once").click();
  await visit(page, "Traffic");
  await page.getByLabel("Verdict", { exact: true }).selectOption("Approved");
  await rowWith(page, "/v1/refunds").getByText("200", { exact: true }).waitFor();
}

async function singleSignOn(page) {
  await button(page, "Continue with single sign-on").click();
  await page.locator("[name=login]").fill("payments-lead");
  await page.locator("[name=password]").fill("any");
  await button(page, "Sign-in").click();
  await button(page, "Continue").click();

  await rowWith(page, "/v1/of-payments").waitFor();
  assert.ok(!page.url().includes("code="));
  assert.equal(await page.locator("#operator").textContent(), "oidc:payments-lead");
  assert.equal(await page.locator("#requests tr").count(), 1);
  await visit(page, "Sandboxes");
  await rowWith(page, "payments-job").waitFor();
  assert.equal(await page.getByText("search-job").count(), 0);
  await button(page, "Revoke…").click();
  await button(page.getByRole("dialog"), "Revoke").click();
  await page.getByText("No sandboxes yet").waitFor();
}

async function main() {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
  // The issuer's certificate is trusted by its key's hash.
  const { ISSUER, ISSUER_KEY = "" } = process.env;
  const args = ["--disable-gpu", `--ignore-certificate-errors-spki-list=${ISSUER_KEY}`];
  const browser = await chromium.launch({ executablePath, args });
  try {
    const page = await browser.newPage();
    page.setDefaultTimeout(100_000);
    const faults = [];
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (line) => line.type() === "error" && faults.push(line.text()));
    page.on("request", (sent) => [new URL(url).origin, ISSUER].includes(new URL(sent.url()).origin) || faults.push(sent.url()));
    await page.goto(url);
    await { shift, demo, singleSignOn }[scene](page);
    assert.deepEqual(faults.filter((fault) => !fault.includes("status of 401")), []);
    assert.deepEqual(await page.context().cookies(url), []);
  } finally {
    await browser.close();
  }
}

main();
