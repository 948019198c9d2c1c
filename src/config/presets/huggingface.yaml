# Hugging Face Hub: search, metadata and small files (large ones need huggingface-downloads too)
hosts: [huggingface.co]
inject: bearer
placeholder: { env: HF_TOKEN, value: hf_keystile_placeholder }
allow:
  - name: files
    request: GET /**/resolve/**
  - name: metadata
    request: GET /api/{models,datasets,resolve-cache,models-tags-by-type,datasets-tags-by-type}/**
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
