# Stripe API, read-only
hosts: [api.stripe.com]
inject: bearer
placeholder: { env: [STRIPE_API_KEY, STRIPE_SECRET_KEY], value: sk_test_keystile_placeholder }
strip: { query: [key], body: [key] }
# The passwords are those of a terminal's wireless network. The URLs repeat the client secret.
mask_fields: [client_secret, client_token, password, private_key_file_password, redirect.url,
  redirect_to_url.url, authorize_with_url.url, alipay_handle_redirect.url, use_stripe_sdk]
allow:
  - name: read
    request: GET /v1/**
deny:
  - name: no-stored-secrets
    request: ANY /v1/apps/secrets/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-card-numbers
    request: ANY /v1/issuing/cards/**
    message: This endpoint can show a card's number and CVC, which must stay outside the sandbox.
  - name: no-short-lived-keys
    request: ANY /v1/{ephemeral_keys,account_sessions,customer_sessions,terminal/connection_tokens}/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-logins
    request: ANY /v1/{account_links,accounts/*/login_links,billing_portal/sessions,terminal/onboarding_links}
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-webhook-changes
    request: POST|DELETE /v1/webhook_endpoints/**
    message: A webhook sends the account's events to any address, so it is closed to sandboxes.
  - name: no-v2-keys
    request: ANY /v2/{billing/meter_event_session,core/account_links}
    message: This endpoint hands out credentials, which must stay outside the sandbox.
