// chat_anthropic.cjs NODE_MODULES: prints each piece of a streamed answer as it arrives.
const { Anthropic } = require(`${process.argv[2]}/@anthropic-ai/sdk`);

new Anthropic().messages
  .stream({ model: "test", max_tokens: 16, messages: [{ role: "user", content: "Count" }] })
  .on("text", (text) => console.log(text));
