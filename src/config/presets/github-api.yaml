# GitHub REST API, read-only (no GraphQL, whose one path also writes)
hosts: [api.github.com]
inject: bearer
placeholder: { env: [GITHUB_TOKEN, GH_TOKEN], value: ghp_keystile_placeholder }
strip: { query: [access_token, client_secret] }
mask_fields: [temp_clone_token, tempCloneToken]
allow:
  - name: read
    request: GET /**
# A leading ** also covers the numeric spellings, /repositories/ID and /organizations/ID.
deny:
  - name: no-found-secrets
    request: ANY /**/secret-scanning/alerts/**
    message: Secret scanning alerts quote live credentials, which must stay outside the sandbox.
  - name: no-runner-tokens
    request: ANY /**/actions/runners/{registration-token,remove-token,generate-jitconfig}
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-installation-tokens
    request: ANY /**/installations/*/access_tokens
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-other-tokens
    request: ANY /{applications,authorizations,app-manifests,copilot_internal}/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-codespace-tokens
    request: ANY /**/codespaces/**
    query: { internal: "*" }
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  # Its key is `url`, which cannot be masked without harm to every other reply.
  - name: no-webhook-urls
    request: ANY /{repos/*/*,repositories/*,orgs/*,organizations/*}/hooks/**
    message: A webhook's URL is often a credential, which must stay outside the sandbox.
