# Google Cloud: Cloud Storage downloads and Vertex AI model calls, with an OAuth access token
hosts: [storage.googleapis.com, aiplatform.googleapis.com]
inject: bearer
placeholder:
  env: [CLOUDSDK_AUTH_ACCESS_TOKEN, GOOGLE_OAUTH_ACCESS_TOKEN]
  value: ya29.keystile-placeholder
# Google's front end also takes a credential, or a project to bill, from these places.
strip:
  headers: [x-goog-user-project, x-goog-iam-authority-selector]
  query: [key, $key, $httpHeaders, access_token, oauth_token, bearer_token, userProject,
    $userProject, X-Goog-Credential, X-Goog-Signature, X-Amz-Credential, X-Amz-Signature,
    GoogleAccessId, AWSAccessKeyId, Signature]
# An object's name is one segment, with its slashes encoded.
encoded_slash: literal
meter: vertex
allow:
  - name: storage
    request: GET /storage/v1/b/**
  - name: download
    request: GET /download/storage/v1/b/*/o/*
  - name: generate
    request: POST /{v1,v1beta1}/projects/*/locations/*/publishers/*/models/*:{generateContent,streamGenerateContent,countTokens,computeTokens,embedContent}
  - name: predict
    request: POST /{v1,v1beta1}/projects/*/locations/*/publishers/*/models/*:{predict,rawPredict,streamRawPredict}
deny:
  - name: no-hmac-keys
    request: ANY /storage/v1/projects/*/hmacKeys/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  # Batched calls are in the body, where no rule on the path sees them.
  - name: no-batches
    request: ANY /batch/**
    message: Send each call as a request of its own.
  # These matter once `hosts` takes in IAM.
  - name: no-tokens
    request: ANY /**/serviceAccounts/*:{generateAccessToken,generateIdToken,signBlob,signJwt}
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-account-keys
    request: ANY /*/projects/*/serviceAccounts/*/keys*/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  # Google's front end reads a form as more of the query, a key included.
  - name: no-forms
    request: POST /**
    headers: { content-type: "*x-www-form-urlencoded*" }
    unless: { request: POST /upload/** }
    message: "Send the call as JSON, with `Content-Type: application/json`."
