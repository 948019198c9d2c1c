# Anthropic API: messages, token counts and the list of models
hosts: [api.anthropic.com]
inject: { header: x-api-key }
placeholder: { env: ANTHROPIC_API_KEY, value: sk-ant-api03-keystile-placeholder }
meter: anthropic
allow:
  - name: messages
    request: POST /v1/messages
  - name: count-tokens
    request: POST /v1/messages/count_tokens
  - name: models
    request: GET /v1/models/**
deny:
  - name: no-administration
    request: ANY /v1/organizations/**
    message: The Admin API manages keys and members, so it is closed to sandboxes.
  - name: no-oauth
    request: ANY /{v1,api}/oauth/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-tunnel-tokens
    request: ANY /v1/tunnels/*/{reveal_token,rotate_token}
    message: This endpoint hands out credentials, which must stay outside the sandbox.
