// get.mjs fetch|https URL: prints the reply's body, then its status.
import https from "node:https";
import { text } from "node:stream/consumers";

const [library, url] = process.argv.slice(2);
const headers = { Authorization: `Bearer ${process.env.API_KEY}` };

if (library === "fetch") {
  const reply = await fetch(url, { headers });
  console.log(`${await reply.text()}\n${reply.status}`);
} else {
  https.get(url, { headers }, async (reply) => {
    console.log(`${await text(reply)}\n${reply.statusCode}`);
  });
}
