# A first step for an agent that already runs: take its key away today, and learn from the audit
# log what else it reaches. Add a service for each host that it needs, then set `unmatched: deny`.
# Until then it can send anything to any public host.
version: 1

# Hosts that no service lists are forwarded with no secret, and recorded as `observe`.
unmatched: observe

block: ["pastes.example", "**.pastes.example"]

secrets:
  anthropic: { env: ANTHROPIC_API_KEY }

services:
  anthropic:
    preset: anthropic
    secret: anthropic
    # Adds to the preset's rules.
    also_allow:
      - GET|POST /v1/messages/batches/**

tests:
  - { request: POST https://api.anthropic.com/v1/messages/batches, expect: allow }
  # A listed host is held to its rules from the start.
  - { request: POST https://api.anthropic.com/v1/files, expect: deny }
  - { request: POST https://api.example.com/anything, expect: observe }
  - { request: GET https://pastes.example/, expect: deny }
