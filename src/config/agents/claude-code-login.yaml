# Claude Code with a subscription: it signs in itself, and holds that token
programs: [claude]
services:
  claude-code-login:
    hosts: [api.anthropic.com]
    meter: anthropic
    allow:
      - { name: messages, request: POST /v1/messages }
      - { name: count-tokens, request: POST /v1/messages/count_tokens }
      - { name: models, request: GET /v1/models/** }
      - { name: hello, request: GET /api/hello }
      - { name: account, request: "GET /api/oauth/{profile,usage,claude_cli/roles}" }
      - { name: organization-policy, request: "GET /api/claude_code/{settings,policy_limits}" }
  claude-code-login-platform:
    hosts: [platform.claude.com]
    allow:
      - { name: hello, request: GET /v1/oauth/hello }
      - { name: sign-in, request: POST /v1/oauth/token }
      - { name: sign-out, request: POST /v1/oauth/token/revoke }
variables:
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1"
  CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL: "1"
settings:
  /etc/claude-code/managed-settings.d/keystile.json: |
    { "sandbox": { "enabled": false }, "skipWebFetchPreflight": true }
