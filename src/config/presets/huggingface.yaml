# Hugging Face Hub: search and download models and data sets (no upload, no inference)
hosts:
  - huggingface.co
  - cdn-lfs.hf.co
  - cdn-lfs-us-1.hf.co
  - cdn-lfs-eu-1.hf.co
  - "**.cdn.hf.co"
  - "*.xethub.hf.co"
  - "*.xethub-eu.hf.co"
inject: bearer
placeholder: { env: HF_TOKEN, value: hf_keystile_placeholder }
allow:
  # The storage paths take a signed URL or a read token for one repository, not the account's
  # token. These rules come first, since the first match decides what is attached.
  - name: stored-files
    request: GET /{repos,xet-bridge-us,xet-bridge-eu,xorbs}/**
    auth: none
  - name: stored-chunks
    request: GET /{v1,v2}/{reconstructions,xorbs}/**
    auth: keep
  - name: files
    request: GET /**/resolve/**
  - name: metadata
    request: GET /api/{models,datasets,resolve-cache}/**
  - name: file-metadata
    request: POST /api/{models,datasets}/{*,*/*}/paths-info/**
  - name: whoami
    request: GET /api/whoami-v2
deny:
  - name: no-write-tokens
    request: ANY /api/**/xet-write-token/**
    message: This endpoint hands out a credential for uploads, which must stay outside the sandbox.
  - name: no-repository-tokens
    request: ANY /api/*/{*,*/*}/jwt
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-login
    request: ANY /oauth/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
