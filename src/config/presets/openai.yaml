# OpenAI API: responses, chat, embeddings, moderation and the list of models
hosts: [api.openai.com]
inject: bearer
placeholder: { env: OPENAI_API_KEY, value: sk-proj-keystile-placeholder }
# These would let a sandbox choose whom a key with several projects bills.
strip: { headers: [OpenAI-Organization, OpenAI-Project] }
meter: openai
allow:
  - name: responses
    request: POST /v1/responses
  - name: response-helpers
    request: POST /v1/responses/{input_tokens,compact}
  - name: chat
    request: POST /v1/chat/completions
  - name: completions
    request: POST /v1/completions
  - name: embeddings
    request: POST /v1/embeddings
  - name: moderations
    request: POST /v1/moderations
  - name: models
    request: GET /v1/models/**
deny:
  - name: no-administration
    request: ANY /v1/{organization,projects}/**
    message: The administration API manages keys and members, so it is closed to sandboxes.
  - name: no-realtime-keys
    request: ANY /v1/realtime/**/{client_secrets,sessions,transcription_sessions}
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-chatkit-keys
    request: ANY /v1/chatkit/sessions/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-webhook-changes
    request: POST|DELETE /v1/webhook_endpoints/**
    message: A webhook sends the account's events to any address, so it is closed to sandboxes.
