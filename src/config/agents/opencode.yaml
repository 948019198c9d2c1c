# opencode
programs: [opencode]
vendors: [anthropic, openai, gemini]
services:
  opencode:
    hosts: [models.dev]
    allow: [GET /]
