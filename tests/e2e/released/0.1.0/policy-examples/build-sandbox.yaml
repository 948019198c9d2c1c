# A build that runs untrusted install scripts. It can download from the company's mirrors and from
# GitHub, and can publish nowhere. The mirrors' passwords never enter the build.
version: 1

secrets:
  # Files are read again as they change, so a mounted Kubernetes Secret can rotate.
  pypi: { file: /run/secrets/pypi-password }
  npm: { file: /run/secrets/npm-token }

services:
  pypi:
    preset: pypi
    hosts: [pypi.corp.example]
    secret: pypi
    inject: { basic: builds }
    # Private addresses are refused unless a service names their range.
    upstream: { networks: [10.30.0.0/24] }

  npm:
    preset: npm
    hosts: [npm.corp.example]
    secret: npm
    inject: bearer
    upstream: { networks: [10.30.0.0/24] }
    # These join the preset's own deny rules.
    deny:
      - name: withdrawn
        request: GET /acme-legacy-auth/**
        message: This package is withdrawn. Use @acme/auth.

  crates: { preset: crates, hosts: [crates.corp.example, crate-files.corp.example] }
  go: { preset: go, hosts: [go.corp.example] }
  # apt checks signatures itself, and most mirrors speak plain HTTP.
  debian: { preset: debian, hosts: ["http://apt.corp.example"] }

  # With no secret, these reach public repositories only.
  github-git: { preset: github-git, auth: none }
  github-downloads: { preset: github-downloads }

tests:
  - { request: GET https://pypi.corp.example/simple/requests/, expect: allow }
  - { request: POST https://pypi.corp.example/legacy/, expect: deny }
  - { request: POST https://npm.corp.example/-/npm/v1/security/advisories/bulk, expect: allow }
  - { request: GET https://npm.corp.example/-/npm/v1/tokens, expect: deny }
  - { request: GET https://npm.corp.example/acme-legacy-auth, expect: deny }
  - { request: PUT https://crates.corp.example/api/v1/crates/new, expect: deny }
  - { request: GET https://go.corp.example/example.com/lib/@v/v1.2.0.zip, expect: allow }
  - { request: GET http://apt.corp.example/debian/dists/stable/InRelease, expect: allow }
  - { request: GET https://github.com/acme/tool/releases/download/v1/tool.tar.gz, expect: allow }
  - { request: POST https://github.com/acme/tool.git/git-receive-pack, expect: deny }
