# codex-login
programs: [codex]
services:
  codex-login:
    hosts: [auth.openai.com]
    allow: [GET /]
