# Codex with an OpenAI API key
programs: [codex]
services:
  codex:
    preset: openai
    placeholder: { env: [OPENAI_API_KEY, CODEX_API_KEY], value: sk-proj-keystile-placeholder }
    also_allow:
      - name: cached-search
        request: POST /v1/alpha/search
        json: { /settings/external_web_access: false }
settings:
  # Its own sandbox needs user namespaces, and only a requirement outranks `--sandbox`. Without
  # that sandbox it would turn to live search, in which the vendor contacts any host.
  /etc/codex/requirements.toml: |
    default_permissions = ":danger-full-access"
    allowed_web_search_modes = ["cached"]

    [allowed_permission_profiles]
    ":danger-full-access" = true
  # With the built-in provider, the interactive screen takes no key from the environment.
  /etc/codex/config.toml: |
    model_provider = "keystile"
    check_for_update_on_startup = false
    analytics.enabled = false
    feedback.enabled = false

    [model_providers.keystile]
    name = "OpenAI"
    base_url = "https://api.openai.com/v1"
    env_key = "OPENAI_API_KEY"

    [features]
    api_key_model_discovery = false
    # A daemon would also serve other runs that share the home, under this run's policy.
    daemon_auto_start = false
    plugins = false
quiet:
  - raw.githubusercontent.com/openai/codex/main/announcement_tip.toml
