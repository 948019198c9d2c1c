# codex
programs: [codex]
services:
  codex:
    preset: openai
