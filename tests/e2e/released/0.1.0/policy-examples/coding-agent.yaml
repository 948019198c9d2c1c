# A coding agent that works on one repository, acme/app. It calls a model, clones, pushes, opens
# pull requests and installs packages. It holds neither key.
version: 1

secrets:
  anthropic: { env: ANTHROPIC_API_KEY }
  github: { env: GITHUB_TOKEN }

services:
  anthropic: { preset: anthropic, secret: anthropic }

  # One secret in two forms: the API takes it as a bearer token, and git as a password.
  github-api:
    preset: github-api
    secret: github
    # `allow` replaces the preset's GET /**, so the token's other repositories are out of reach.
    allow:
      - GET /repos/acme/app/**
      - name: open-pull-requests
        request: POST /repos/acme/app/pulls
      - name: comment
        request: POST /repos/acme/app/issues/*/comments
    deny:
      - name: no-webhooks
        request: ANY /repos/acme/app/hooks/**
        message: Webhook URLs often hold credentials, so they are closed to agents.

  github-git:
    preset: github-git
    secret: github
    allow:
      - name: agent-branches
        request: ANY /acme/{app,app.git}/**
        git: { fetch: true, push: [refs/heads/agent/**] }

  npm: { preset: npm, hosts: [npm.corp.example] }

tests:
  - { request: POST https://api.anthropic.com/v1/messages, expect: allow }
  - { request: POST https://api.github.com/repos/acme/app/pulls, expect: allow }
  - { request: PUT https://api.github.com/repos/acme/app/pulls/7/merge, expect: deny }
  - { request: GET https://api.github.com/repos/acme/payroll, expect: deny }
  - { request: GET https://api.github.com/repos/acme/app/hooks, expect: deny }
  - { request: POST https://api.github.com/gists, expect: deny }
  - { request: POST https://github.com/acme/app.git/git-receive-pack, data: push refs/heads/agent/fix, expect: allow }
  - { request: POST https://github.com/acme/app.git/git-receive-pack, data: push refs/heads/main, expect: deny }
  - { request: POST https://github.com/other/app.git/git-upload-pack, expect: deny }
  - { request: GET https://npm.corp.example/@acme%2fui, expect: allow }
  - { request: PUT https://npm.corp.example/@acme%2fui, expect: deny }
