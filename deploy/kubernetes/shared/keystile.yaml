# A policy for the Helm chart, under which each pod in the namespace `agents` is one sandbox.
version: 1

secrets:
  anthropic: { file: /run/secrets/keystile-secrets/anthropic }

services:
  anthropic: { preset: anthropic, secret: anthropic }

roles:
  agent:
    services: [anthropic]
    identify:
      - jwt:
          # Yours is in: kubectl get --raw /.well-known/openid-configuration
          issuer: https://kubernetes.default.svc.cluster.local
          audience: keystile
          subject: "system:serviceaccount:agents:*"
          jwks_url: https://kubernetes.default.svc/openid/v1/jwks
          ca_file: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
          token_file: /var/run/secrets/kubernetes.io/serviceaccount/token
