# Rust crates from a sparse registry: fetch, never publish or yank
allow:
  # Each registry names its own download paths, in its config.json.
  - name: download
    request: GET /**
deny:
  - name: no-tokens
    request: ANY /api/v1/{me,tokens,trusted_publishing}/**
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
