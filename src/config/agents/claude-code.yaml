# Claude Code with an Anthropic API key
programs: [claude]
services:
  claude-code:
    preset: anthropic
    also_allow:
      # The first-run screens exit unless this and the platform's hello both answer.
      - { name: hello, request: GET /api/hello, auth: none }
      - { name: organization-policy, request: "GET /api/claude_code/{settings,policy_limits}" }
  claude-code-platform:
    hosts: [platform.claude.com]
    auth: none
    allow:
      - { name: hello, request: GET /v1/oauth/hello }
variables:
  # Telemetry, error reports, feedback and update checks.
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1"
  CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL: "1"
settings:
  # A drop-in leaves a company's managed-settings.json in force. WebFetch's preflight would tell
  # the vendor of each host, which the policy decides on anyway.
  /etc/claude-code/managed-settings.d/keystile.json: |
    { "sandbox": { "enabled": false }, "skipWebFetchPreflight": true }
defaults:
  # It asks whether to use a key from the environment, and knows one by its last 20 characters.
  .claude.json: |
    {
      "hasCompletedOnboarding": true,
      "customApiKeyResponses": { "approved": ["keystile-placeholder"], "rejected": [] }
    }
