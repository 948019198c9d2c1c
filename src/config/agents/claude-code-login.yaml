# claude-code-login
programs: [claude]
services:
  claude-code-login:
    hosts: [platform.claude.com]
    allow: [GET /]
