"""Streams answers through the SDK's call that is named, and prints each, until one is refused."""

import sys
from typing import Any

MESSAGES: Any = [{"role": "user", "content": "Count"}]


def anthropic_messages() -> str:
    import anthropic

    messages = anthropic.Anthropic().messages
    with messages.stream(model="test", max_tokens=500, messages=MESSAGES) as stream:
        return "".join(stream.text_stream)


def openai_chat() -> str:
    import openai

    stream = openai.OpenAI().chat.completions.create(
        model="test", max_completion_tokens=500, messages=MESSAGES, stream=True
    )
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def openai_responses() -> str:
    import openai

    stream = openai.OpenAI().responses.create(
        model="test", max_output_tokens=500, input="Count", stream=True
    )
    return "".join(event.delta for event in stream if event.type == "response.output_text.delta")


for _ in range(10):
    print(globals()[sys.argv[1]](), flush=True)
