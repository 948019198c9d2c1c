version: 1
secrets:
  shop-key:
    file: key
services:
  shop:
    hosts: [{host}]
    secret: shop-key
    inject: bearer
    upstream:
      address: "{address}"
      ca_file: api/ca.pem
    allow:
      - GET /v1/**
    deny:
      - name: no-deletes
        request: DELETE /**
        message: agents may not delete orders
