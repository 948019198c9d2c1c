# Container images and other OCI artifacts: pull, never push
allow:
  - name: version
    request: GET /v2/
  - name: pull
    request: GET /v2/**/{manifests,blobs,referrers}/*
  - name: tags
    request: GET /v2/**/tags/list
# The gateway makes the token exchange itself, through a `registry` secret.
deny:
  - name: no-tokens
    request: ANY /{token,v2/token,v2/auth,jwt/auth,service/token,oauth2/*}
    message: This endpoint hands out credentials, which must stay outside the sandbox.
