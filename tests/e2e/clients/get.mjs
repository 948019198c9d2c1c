// get.mjs fetch|https URL: prints the response's body, then its status.
import https from "node:https";
import { text } from "node:stream/consumers";

const [library, url] = process.argv.slice(2);
const headers = { Authorization: `Bearer ${process.env.API_KEY}` };

if (library === "fetch") {
  const response = await fetch(url, { headers });
  console.log(`${await response.text()}\n${response.status}`);
} else {
  https.get(url, { headers }, async (response) => {
    console.log(`${await text(response)}\n${response.statusCode}`);
  });
}
