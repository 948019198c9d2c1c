# Every host is pinned to the target's own origin, so no input can make the gateway dial another.
version: 1
secrets:
  key: { file: key }
services:
  api:
    hosts: [a.test, "http://a.test"]
    secret: key
    inject: bearer
    insecure_http: true
    upstream: { address: "ORIGIN", ca_file: origin/ca.pem }
    allow:
      - GET /pub/**
      - POST /pub/*/items
      - { request: GET /socket, websocket: true }
      - { request: POST /pay, json: { /amount: { max: 100 } } }
    deny:
      - ANY /pub/secret/**
  open:
    hosts: [c.test, "http://c.test"]
    upstream: { address: "ORIGIN", ca_file: origin/ca.pem }
    allow:
      - GET|PUT /open/**
