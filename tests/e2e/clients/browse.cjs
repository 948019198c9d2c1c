// browse.cjs URL: prints the page's text once its script has run.
const { chromium } = require(`${process.env.E2E_NODE_MODULES}/playwright-core`);

(async () => {
  const browser = await chromium.launch({ executablePath: "/usr/lib/chromium/chromium" });
  const page = await browser.newPage();
  page.setDefaultTimeout(0);
  await page.goto(process.argv[2]);
  console.log(await page.innerText("body"));
  await browser.close();
})();
