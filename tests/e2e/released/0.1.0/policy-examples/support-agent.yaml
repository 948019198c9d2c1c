# A support agent that reads open tickets, leaves notes and looks up invoices. Its keys are in
# Vault, which the gateway finds through VAULT_ADDR and VAULT_TOKEN.
version: 1

secrets:
  openai: { vault: { path: secret/support, field: openai } }
  helpdesk: { vault: { path: secret/support, field: helpdesk } }
  billing: { vault: { path: secret/support, field: billing } }

services:
  openai: { preset: openai, secret: openai }

  helpdesk:
    hosts: [helpdesk.example.com]
    secret: helpdesk
    inject: { header: X-Api-Key }
    # The client library will not start without a key, so it gets this one.
    placeholder: { env: HELPDESK_API_KEY, value: hd_placeholder }
    allow:
      - name: list-open-tickets
        request: GET /v2/tickets
        query: { status: open }
      - GET /v2/tickets/*
      - POST /v2/tickets/*/notes

  billing:
    hosts: [billing.corp.example]
    secret: billing
    inject: bearer
    upstream: { networks: [10.20.0.0/16] }
    allow:
      - GET /v1/{invoices,customers}/**
    deny:
      # The agent reads `message`, so say what it should do instead.
      - name: no-cards
        request: ANY /v1/customers/*/cards/**
        message: Card details are closed to agents. Hand the ticket to the billing team.
      - name: no-exports
        request: GET /v1/*/export
        unless: { query: { scope: summary } }
        message: Only summaries may be exported. Add scope=summary.

tests:
  - { request: "GET https://helpdesk.example.com/v2/tickets?status=open", expect: allow }
  - { request: "GET https://helpdesk.example.com/v2/tickets?status=closed", expect: deny }
  - { request: POST https://helpdesk.example.com/v2/tickets/41/notes, expect: allow }
  - { request: DELETE https://helpdesk.example.com/v2/tickets/41, expect: deny }
  - { request: GET https://billing.corp.example/v1/invoices/in_1, expect: allow }
  - { request: GET https://billing.corp.example/v1/customers/c_1/cards, expect: deny }
  - { request: GET https://billing.corp.example/v1/invoices/export, expect: deny }
  - { request: "GET https://billing.corp.example/v1/invoices/export?scope=summary", expect: allow }
  - { request: POST https://billing.corp.example/v1/refunds, expect: deny }
