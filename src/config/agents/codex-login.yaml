# Codex with a ChatGPT subscription: it signs in itself, and holds that token
programs: [codex]
services:
  codex-login:
    hosts: [chatgpt.com]
    meter: openai
    allow:
      - { name: responses, request: POST /backend-api/codex/responses }
      - { name: compact, request: POST /backend-api/codex/responses/compact }
      - name: cached-search
        request: POST /backend-api/codex/alpha/search
        json: { /settings/external_web_access: false }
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
  # Its own sandbox needs user namespaces, and only a requirement outranks `--sandbox`. Without
  # that sandbox it would turn to live search, in which the vendor contacts any host.
  /etc/codex/requirements.toml: |
    default_permissions = ":danger-full-access"
    allowed_web_search_modes = ["cached"]

    [allowed_permission_profiles]
    ":danger-full-access" = true
  /etc/codex/config.toml: |
    check_for_update_on_startup = false
    analytics.enabled = false
    feedback.enabled = false

    [features]
    apps = false
    # A daemon would also serve other runs that share the home, under this run's policy.
    daemon_auto_start = false
    enable_request_compression = false
    plugins = false
quiet:
  - chatgpt.com/backend-api/wham/{rate-limit-reset-credits,security-setup,settings/user}
  - raw.githubusercontent.com/openai/codex/main/announcement_tip.toml
