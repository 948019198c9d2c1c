# Codex with a ChatGPT subscription: it signs in itself, and holds that token
programs: [codex]
services:
  codex-login:
    hosts: [chatgpt.com]
    allow:
      - { name: responses, request: POST /backend-api/codex/responses }
      - { name: compact, request: POST /backend-api/codex/responses/compact }
      - { name: models, request: GET /backend-api/codex/models }
      - { name: account, request: GET /backend-api/wham/accounts/check }
      - { name: usage, request: GET /backend-api/wham/usage }
      - { name: organization-policy, request: GET /backend-api/wham/config/bundle }
  codex-login-auth:
    hosts: [auth.openai.com]
    allow:
      - { name: device-code, request: "POST /api/accounts/deviceauth/{usercode,token}" }
      - { name: sign-in, request: "POST /oauth/{token,revoke}" }
settings:
  # Its own sandbox needs user namespaces. Only a requirement outranks `--sandbox`.
  /etc/codex/requirements.toml: |
    default_permissions = ":danger-full-access"

    [allowed_permission_profiles]
    ":danger-full-access" = true
  /etc/codex/config.toml: |
    check_for_update_on_startup = false
    analytics.enabled = false
    feedback.enabled = false

    [features]
    apps = false
    daemon_auto_start = false
    plugins = false
quiet:
  - raw.githubusercontent.com/openai/codex/main/announcement_tip.toml
