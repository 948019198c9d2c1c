# Gemini API: all of `gemini`, and the Interactions API
hosts: [generativelanguage.googleapis.com]
inject: { header: x-goog-api-key }
placeholder: { env: [GEMINI_API_KEY, GOOGLE_GENERATIVE_AI_API_KEY], value: AIza-keystile-placeholder }
# Google's front end also takes a credential, or a project to bill, from these places.
strip:
  headers: [x-goog-user-project, x-goog-iam-authority-selector]
  query: [key, $key, $httpHeaders, access_token, oauth_token, bearer_token, $userProject]
meter: gemini
allow:
  - name: generate
    request: POST /{v1,v1beta}/models/*:{generateContent,streamGenerateContent}
  - name: embed
    request: POST /{v1,v1beta}/models/*:{embedContent,batchEmbedContents}
  - name: count-tokens
    request: POST /{v1,v1beta}/models/*:countTokens
  - name: models
    request: GET /{v1,v1beta}/models
  - name: model
    request: GET /{v1,v1beta}/models/*
  - name: create-interaction
    request: POST /{v1,v1beta}/interactions
  # There is no list, so a sandbox reaches only the interactions whose ids it knows.
  - name: interaction
    request: GET|DELETE /{v1,v1beta}/interactions/*
  - name: cancel-interaction
    request: POST /{v1,v1beta}/interactions/*/cancel
deny:
  - name: no-ephemeral-tokens
    request: ANY /*/{auth_tokens,authTokens}*/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  # Google's front end reads a form as more of the query, a key included.
  - name: no-forms
    request: POST /**
    headers: { content-type: "*x-www-form-urlencoded*" }
    unless: { request: POST /upload/** }
    message: "Send the call as JSON, with `Content-Type: application/json`."
