"""A stand-in for three vendors' model APIs, which streams the tool calls of a script."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.origin import Request, Response, json_response

type Json = dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    """Text for `arguments` is the input of one of OpenAI's free-form tools."""

    name: str
    arguments: Mapping[str, object] | str


@dataclass(frozen=True)
class Turn:
    text: str
    call: ToolCall | None = None
    call_id: str = ""


@dataclass(frozen=True)
class Task:
    prompt: str
    calls: Sequence[ToolCall]
    answer: str


class Model:
    """An origin's app. It keeps no state: the conversation shows which calls have been made."""

    def __init__(self) -> None:
        self._tasks: list[Task] = []

    def on(self, prompt: str, calls: Sequence[ToolCall], answer: str) -> None:
        """Once a conversation has `prompt`, makes each call in turn and then says `answer`."""
        self._tasks.append(Task(prompt, calls, answer))

    def __call__(self, request: Request) -> Response:
        path = request.target.partition("?")[0]
        if request.method != "POST":
            return json_response({"error": {"message": "not found"}}, 404)
        if path.endswith(("/count_tokens", ":countTokens")):
            return json_response({"input_tokens": 10, "totalTokens": 10})
        body = json.loads(request.body)
        turn = self._next_turn(body)
        if path == "/v1/messages":
            return _anthropic(turn, body)
        if path.endswith("/responses"):
            return _event_stream(_openai(turn, body))
        if re.fullmatch(r"/v1beta/models/.*:(streamG|g)enerateContent", path):
            return _gemini(turn, body, ":stream" in path)
        return json_response({"error": {"message": "not found"}}, 404)

    def _next_turn(self, body: Json) -> Turn:
        text = json.dumps(body)
        # Agents also ask for titles and summaries, and offer no tools then.
        if not re.search(r'"(input_schema|parameters|parametersJsonSchema)": ', text):
            return Turn("A side remark")
        for number, task in reversed(list(enumerate(self._tasks))):
            if task.prompt in text:
                for step, call in enumerate(task.calls):
                    if (call_id := f"call_{number}_{step}_") not in text:
                        return Turn(f"Step {step + 1} follows.", call, call_id)
                return Turn(task.answer)
        return Turn("Nothing to do")


def _words(text: str) -> list[str]:
    return re.findall(r"\S+\s*", text)


def _event_stream(events: Iterable[Json]) -> Response:
    def encode(event: Json) -> bytes:
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n".encode()

    return Response(map(encode, events), headers={"Content-Type": "text/event-stream"})


def _anthropic(turn: Turn, body: Json) -> Response:
    usage = {"input_tokens": 10, "output_tokens": 5}
    message: Json = {"id": f"msg_{turn.call_id}{len(body['messages'])}", "type": "message"}
    message |= {"role": "assistant", "model": body["model"], "usage": usage}
    stop = {"stop_reason": "tool_use" if turn.call else "end_turn", "stop_sequence": None}
    if not body.get("stream"):
        return json_response(message | stop | {"content": [{"type": "text", "text": turn.text}]})

    def block(index: int, start: Json, deltas: Iterable[Json]) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    def events() -> Iterator[Json]:
        yield {"type": "message_start", "message": message | {"content": []}}
        words = ({"type": "text_delta", "text": word} for word in _words(turn.text))
        yield from block(0, {"type": "text", "text": ""}, words)
        if turn.call:
            start = {"type": "tool_use", "id": turn.call_id, "name": turn.call.name, "input": {}}
            pieces = _words(json.dumps(turn.call.arguments))
            deltas = ({"type": "input_json_delta", "partial_json": piece} for piece in pieces)
            yield from block(1, start, deltas)
        yield {"type": "message_delta", "delta": stop, "usage": usage}
        yield {"type": "message_stop"}

    return _event_stream(events())


def _openai(turn: Turn, body: Json) -> Iterator[Json]:
    serial = len(body["input"])
    response = {"id": f"resp_{serial}", "created_at": 1, "model": body["model"]}
    yield {"type": "response.created", "response": response}

    message: Json = {"type": "message", "id": f"msg_{serial}", "role": "assistant", "content": []}
    yield {"type": "response.output_item.added", "output_index": 0, "item": message}
    for word in _words(turn.text):
        position = {"item_id": message["id"], "output_index": 0, "content_index": 0}
        yield {"type": "response.output_text.delta", "delta": word, **position}
    content = [{"type": "output_text", "text": turn.text, "annotations": []}]
    output: list[Json] = [message | {"content": content}]
    yield {"type": "response.output_item.done", "output_index": 0, "item": output[0]}

    if turn.call:
        item = {"call_id": turn.call_id, "name": turn.call.name, "status": "completed"}
        if isinstance(turn.call.arguments, str):
            item |= {"type": "custom_tool_call", "id": f"ctc_{serial}"}
            item["input"] = turn.call.arguments
        else:
            item |= {"type": "function_call", "id": f"fc_{serial}"}
            item["arguments"] = json.dumps(turn.call.arguments)
        output.append(item)
        yield {"type": "response.output_item.added", "output_index": 1, "item": item}
        yield {"type": "response.output_item.done", "output_index": 1, "item": item}

    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    done = {"status": "completed", "output": output, "usage": usage}
    yield {"type": "response.completed", "response": response | done}


def _gemini(turn: Turn, body: Json, stream: bool) -> Response:
    def chunk(part: Json, **more: object) -> Json:
        usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
        content = {"role": "model", "parts": [part]}
        return {"candidates": [{"index": 0, "content": content, **more}], "usageMetadata": usage}

    if not stream:
        # Gemini CLI has a small model rate each task, to choose the model that does it.
        rating = {"complexity_reasoning": "A small task", "complexity_score": 1}
        wants_json = body.get("generationConfig", {}).get("responseMimeType") == "application/json"
        text = json.dumps(rating) if wants_json else turn.text
        return json_response(chunk({"text": text}, finishReason="STOP"))

    parts: list[Json] = [{"text": word} for word in _words(turn.text)]
    if turn.call:
        call = {"id": turn.call_id, "name": turn.call.name, "args": turn.call.arguments}
        parts.append({"functionCall": call, "thoughtSignature": turn.call_id})
    return _event_stream([*map(chunk, parts[:-1]), chunk(parts[-1], finishReason="STOP")])
