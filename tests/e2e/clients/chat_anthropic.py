"""Prints each piece of a streamed answer as it arrives."""

import anthropic

with anthropic.Anthropic().messages.stream(
    model="test", max_tokens=16, messages=[{"role": "user", "content": "Count"}]
) as stream:
    for text in stream.text_stream:
        print(text, flush=True)
