# A research agent that reads the public web, downloads models and queries one database.
# A URL can carry data out, so this policy protects the keys, not what the agent has read.
version: 1

# Beats every rule below, on any port.
block: ["pastes.example", "**.pastes.example"]

secrets:
  gemini: { env: GEMINI_API_KEY }
  huggingface: { env: HF_TOKEN }

services:
  gemini: { preset: gemini, secret: gemini }
  huggingface: { preset: huggingface, secret: huggingface }
  huggingface-downloads: { preset: huggingface-downloads }

  # A lone ** is every host that no other service lists. It can have no secret, and private
  # addresses stay closed.
  web:
    hosts: ["**"]
    allow:
      # `auth: none` also removes any login that the agent picks up.
      - { name: read, request: GET /**, auth: none }

  # Not HTTP, so the gateway records the connection and passes its bytes unread.
  warehouse:
    hosts: ["warehouse.corp.example:5432"]
    tunnel: true
    upstream: { networks: [10.40.0.0/24] }

tests:
  - { request: GET https://papers.example/abs/1234, expect: allow }
  - { request: POST https://forum.example/posts, expect: deny }
  - { request: GET https://www.pastes.example/new, expect: deny }
  - { request: GET https://huggingface.co/acme/model/resolve/main/config.json, expect: allow }
  - { request: POST https://huggingface.co/api/models/acme/model/commit/main, expect: deny }
  # A listed host answers to its own service alone, never to `web`.
  - { request: GET https://generativelanguage.googleapis.com/v1beta/files, expect: deny }
