version: 1
secrets:
  model-key: { file: key }
  git-token: { file: key }
  shop-key: { file: key }
services:
  models:
    hosts: [models.demo.test]
    secret: model-key
    inject: bearer
    meter: anthropic
    upstream: { address: "API_ADDRESS", ca_file: api/ca.pem }
    allow:
      - { name: chat, request: POST /v1/messages }
    limits:
      - { spend: 50, per: 1h, scope: all }
  git:
    hosts: [git.demo.test]
    secret: git-token
    inject: bearer
    leak_guard: refuse
    upstream: { address: "API_ADDRESS", ca_file: api/ca.pem }
    allow:
      - { name: read-repos, request: GET /repos/acme/** }
      - { name: open-pulls, request: POST /repos/acme/*/pulls }
    deny:
      - { name: keep-repos, request: DELETE /**, message: agents may not delete anything }
  shop:
    hosts: [api.demo.test]
    secret: shop-key
    inject: bearer
    upstream: { address: "API_ADDRESS", ca_file: api/ca.pem }
    allow:
      - { name: read-orders, request: GET /v1/** }
    ask:
      - { name: refunds, request: POST /v1/refunds, message: Check the amount against the ticket. }
roles:
  coder:
    services: [models, git]
    limits:
      - { requests: 300, per: 1m }
      - { spend: 2, per: 5m }
  support:
    services: [models, shop]
    limits:
      - { requests: 120, per: 1m }
      - { spend: 1, per: 5m }
prices:
  "demo-*": { input: 3, output: 15 }
