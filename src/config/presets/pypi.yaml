# Python packages for pip, uv and Poetry: install, never publish
# GitLab's registries also take a token in the query.
strip: { query: [private_token, job_token, access_token] }
allow:
  # Indexes and mirrors each lay out their paths in their own way.
  - name: download
    request: GET /**
deny:
  - name: no-publishing-tokens
    request: ANY /_/oidc/**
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
