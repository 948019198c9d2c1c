// An operator after an incident, in Chromium: node incident.cjs NODE_MODULES SCENE URL WIDTH TOKEN
// It prints a word when the test must act. Screenshots go to the working folder.

const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");

const [modules, scene, url, width, token] = process.argv.slice(2);
const { chromium } = require(`${modules}/playwright-core`);

const button = (parent, name) => parent.getByRole("button", { name, exact: true });
const view = (page) => page.locator("main > section:visible");
const rowWith = (page, hasText) => view(page).locator("tr").filter({ hasText }).first();
const see = (page, words) => page.getByText(words).filter({ visible: true }).first().waitFor();

/** By keyboard alone: Tab until it has the focus, then Enter. */
async function activate(page, target) {
  await target.waitFor();
  for (let tabs = 0; !(await target.evaluate((element) => element === document.activeElement)); tabs++) {
    assert.ok(tabs < 400, "Tab does not reach it");
    await page.keyboard.press("Tab");
  }
  await page.keyboard.press("Enter");
}

const visit = (page, name) => activate(page, page.getByRole("navigation").getByRole("link", { name }));

async function assertFits(page, name) {
  await page.screenshot({ path: `${name}.png` });
  const beyond = await view(page).locator("button, td, .budget, .pill").evaluateAll((all) =>
    all.filter((it) => it.getBoundingClientRect().right > innerWidth).map((it) => it.textContent));
  assert.deepEqual(beyond, [], name);
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), name);
}

async function history(page) {
  await visit(page, "History");
  await page.locator("#senders tr").first().getByText("uploader").waitFor();
  await page.locator("#new-hosts tr").first().getByText("caller").waitFor();
  await assertFits(page, "history");
  await activate(page, page.locator("#senders a").first());
  await see(page, "Ended");
  await see(page, "19.1 MiB");
  assert.equal(await page.locator("#timeline tr").count(), 5);
  await assertFits(page, "sandbox");

  await page.goto(`${url}#history?sandbox=job-5`);
  await see(page, "5 in all.");
  await page.goto(`${url}#history?host=api0.corp.test`);
  await see(page, "The latest 100.");
  await button(page, "Older").click();
  await see(page, "The latest 200.");

  await page.goto(`${url}#history?verdict=deny&sandbox=revoked-one`);
  await activate(page, rowWith(page, "/v1/admin").getByRole("button"));
  await see(page, "Admins only");
  await activate(page, page.getByRole("link", { name: "Explain this request" }));
  await page.locator("#explanation").getByText("api.no-admin").first().waitFor();
  await page.goBack();
  await activate(page, rowWith(page, "/v1/admin").getByRole("link"));
  await rowWith(page, "claims to be").getByText("unauthenticated").waitFor();

  await visit(page, "Sandboxes");
  await see(page, "1 to 50 of 100");
  await assertFits(page, "sandboxes");
  await button(page, "Next").click();
  await see(page, "51 to 100 of 100");
  assert.ok(await button(page, "Next").isDisabled());
  await page.getByLabel("Find a sandbox").fill("suspended-one");
  for (const words of ["Suspended", "0 B of 50 MiB", "0 of 0.004"]) await rowWith(page, "suspended-one").getByText(words, { exact: true }).waitFor();
  await visit(page, "Secrets");
  await rowWith(page, "key").getByText("No end").waitFor();
  await assertFits(page, "secrets");
}

async function approvals(page) {
  await rowWith(page, "/v1/pay").getByText("Held").waitFor();
  await assertFits(page, "traffic");
  await visit(page, "Approvals");
  const card = (hasText) => page.locator("article", { hasText });
  await card("89 50 4e 47").getByText("has stopped waiting").waitFor();
  assert.ok(await card("large").getByText("has stopped waiting").isHidden());
  assert.ok((await card("large").boundingBox()).height < 1000);
  await assertFits(page, "approvals");

  await activate(page, card("89 50 4e 47").getByText("Reject…"));
  await page.getByRole("dialog").getByText("POST https://api.corp.test/v1/pay").waitFor();
  await page.keyboard.type("not this");
  await page.keyboard.press("Enter");
  await card("89 50 4e 47").waitFor({ state: "detached" });
  await card("large").getByText("Grant for a time…").click();
  await page.keyboard.press("Enter");
  await rowWith(page, "by admin").waitFor();
  await assertFits(page, "grants");
  await button(page, "End").dblclick();
  await page.locator("#grants-card").waitFor({ state: "hidden" });
  console.log("ended");

  await activate(page, button(page, "Reject several…"));
  await page.keyboard.press("Enter");
  await see(page, "Nothing is waiting.");
}

async function faults(page) {
  await visit(page, "Approvals");
  await see(page, "You can only view these");
  await visit(page, "History");
  await see(page, "It lacks the records of second.");
  await visit(page, "Traffic");
  await rowWith(page, "/v1/before").waitFor();
  console.log("restart");
  await page.locator("#requests tr", { hasText: "/v1/after" }).nth(29).waitFor();
  await page.evaluate(() => scrollTo(0, document.body.scrollHeight));
  console.log("hang");
  await see(page, "The gateway is not answering.");
  assert.ok((await page.locator("#trouble").boundingBox()).y >= 0);
  await page.screenshot({ path: "hang.png" });
  console.log("stop the vault and the store");
  await visit(page, "Secrets");
  await rowWith(page, "key").getByText("Since").waitFor();
  await assertFits(page, "failing-secret");
  await visit(page, "History");
  await see(page, "The store is down");
  await rowWith(page, "/v1/after").waitFor();
  console.log("remove the token");
  await see(page, "You were signed out");
}

async function main() {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
  const browser = await chromium.launch({ executablePath, args: ["--disable-gpu"] });
  try {
    const page = await browser.newPage({ viewport: { width: Number(width), height: 900 } });
    page.setDefaultTimeout(Number(process.env.TIMEOUT_MS ?? 100_000));
    const errors = [];
    page.on("pageerror", (error) => errors.push(error.message));
    await page.goto(`${url}#token=${token}`);
    await { history, approvals, faults }[scene](page).catch(async (error) => {
      await page.screenshot({ path: "failed.png" });
      throw Object.assign(error, { errors });
    });
    assert.deepEqual(errors, []);
  } finally {
    await browser.close();
  }
}

main();
