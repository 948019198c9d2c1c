"""Prints each piece of a streamed answer as it arrives."""

import openai

stream = openai.OpenAI().chat.completions.create(
    model="test", messages=[{"role": "user", "content": "Count"}], stream=True
)
for chunk in stream:
    print(chunk.choices[0].delta.content, flush=True)
