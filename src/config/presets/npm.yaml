# JavaScript packages for npm, pnpm, Yarn and Bun: install and audit, never publish
# GitLab's registries also take a token in the query.
strip: { query: [private_token, job_token, access_token] }
allow:
  - name: download
    request: GET /**
  # An audit only reads, but posts its list of packages. The ** is a mirror's prefix.
  - name: audit
    request: POST /**/-/npm/v1/security/advisories/bulk
  - name: full-audit
    request: POST /**/-/npm/v1/security/audits
  - name: quick-audit
    request: POST /**/-/npm/v1/security/audits/quick
deny:
  - name: no-tokens
    request: ANY /**/-/npm/v1/{tokens,oidc}/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-login
    request: ANY /**/-/user/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-web-login
    request: ANY /**/-/v1/{login,done}/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  # A mirror may serve its own account API beside the packages.
  - name: no-mirror-keys
    request: ANY /artifactory/api/security/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-mirror-user-tokens
    request: ANY /service/rest/{internal,usertoken}/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-mirror-tokens
    request: ANY /access/api/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-mirror-npmrc
    request: ANY /**/api/npm/auth
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-mirror-scoped-npmrc
    request: ANY /**/api/npm/*/auth/*
    message: This endpoint hands out credentials, which must stay outside the sandbox.
