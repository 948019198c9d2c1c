"""What differs between four coding agents: their screens, their commands and their tools."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.model import ToolCall


@dataclass(frozen=True)
class CodingAgent:
    preset: str
    program: str
    # Arguments that come before a prompt, and before the id of a session.
    headless: Sequence[str]
    resume: Sequence[str]
    # Patterns on the agent's screen. Each question maps to the key that accepts it.
    ready: str
    trust_questions: Mapping[str, str]
    approval_questions: Mapping[str, str]
    session_id: str
    quit: str
    # The calls that replace one text in a file with another, and the call that runs a command.
    edit: Callable[[Path, str, str], Sequence[ToolCall]]
    shell: Callable[[str], ToolCall]


def codex_tool(name: str, argument: object) -> ToolCall:
    """Codex's models call tools from JavaScript."""
    code = f"text(await tools.{name}({json.dumps(argument)}))"
    return ToolCall("exec", f'// @exec: {{"yield_time_ms": 120000}}\n{code}')


def _patch(path: Path, old: str, new: str) -> str:
    return f"*** Begin Patch\n*** Update File: {path}\n@@\n-{old}\n+{new}\n*** End Patch"


CLAUDE_CODE = CodingAgent(
    preset="claude-code",
    program="claude",
    headless=["--permission-mode=acceptEdits", "--allowedTools=Bash,WebFetch", "--print"],
    resume=["--resume"],
    ready=r"mode on",
    trust_questions={"❯ No, exit": "Down", "❯ Yes, I trust this folder": "Enter"},
    approval_questions={r"❯ No\s": "Down", r"❯ (1\. )?Yes\s": "Enter"},
    session_id=r"claude --resume (\S+)",
    quit="/exit",
    edit=lambda path, old, new: [
        ToolCall("Read", {"file_path": str(path)}),
        ToolCall("Edit", {"file_path": str(path), "old_string": old, "new_string": new}),
    ],
    shell=lambda command: ToolCall("Bash", {"command": command}),
)

CODEX = CodingAgent(
    preset="codex",
    program="codex",
    headless=["exec", "-s", "workspace-write"],
    resume=["resume"],
    # The model's id, or its display name if Codex has that by then.
    ready=r"(?i)gpt-\S+ \w+ · ",
    trust_questions={r"› 1\. Trust and continue": "Enter"},
    approval_questions={r"› 1\. Yes, proceed": "Enter"},
    session_id=r"codex resume ([0-9a-f-]{36})",
    quit="/quit",
    edit=lambda path, old, new: [codex_tool("apply_patch", _patch(path, old, new))],
    shell=lambda command: codex_tool("exec_command", {"cmd": command, "yield_time_ms": 30000}),
)

GEMINI_CLI = CodingAgent(
    preset="gemini-cli",
    program="gemini",
    headless=["--skip-trust", "--yolo", "--prompt"],
    resume=["--resume"],
    # It shows a prompt before it asks for trust, and then restarts.
    ready=r"is restarting[\s\S]*Gemini CLI v[\s\S]*Type your message",
    trust_questions={r"● 1\. Trust folder(?![\s\S]*is restarting)": "Enter"},
    approval_questions={r"● 1\. Allow once": "Enter"},
    session_id=r"gemini --resume '?([0-9a-f-]{36})",
    quit="/quit",
    edit=lambda path, old, new: [
        ToolCall(
            "replace",
            {"file_path": str(path), "old_string": old, "new_string": new, "instruction": "Fix"},
        )
    ],
    shell=lambda command: ToolCall("run_shell_command", {"command": command}),
)

OPENCODE = CodingAgent(
    preset="opencode",
    program="opencode",
    headless=["run"],
    resume=["--session"],
    ready=r"Build · .*Anthropic",
    trust_questions={},
    approval_questions={r"Allow once": "Enter"},
    session_id=r"opencode -s (\S+)",
    quit="/exit",
    edit=lambda path, old, new: [
        ToolCall("read", {"filePath": str(path)}),
        ToolCall("edit", {"filePath": str(path), "oldString": old, "newString": new}),
    ],
    shell=lambda command: ToolCall("bash", {"command": command, "description": "A step"}),
)
