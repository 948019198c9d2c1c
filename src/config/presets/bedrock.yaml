# Amazon Bedrock: model calls and the list of models (give hosts, and inject with the region)
placeholder:
  - { env: AWS_ACCESS_KEY_ID, value: KEYSTILEPLACEHOLDER0 }
  - { env: AWS_SECRET_ACCESS_KEY }
# A model may be named by its ARN, which holds a slash.
encoded_slash: literal
meter: bedrock
allow:
  - name: converse
    request: POST /model/*/{converse,converse-stream}
  - name: invoke
    request: POST /model/*/{invoke,invoke-with-response-stream}
  - name: count-tokens
    request: POST /model/*/count-tokens
  - name: models
    request: GET /{foundation-models,inference-profiles}/**
