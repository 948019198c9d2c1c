# git clone and fetch from github.com (no push, no LFS), and its links to downloads
hosts: [github.com]
inject: { basic: x-access-token }
placeholder: { env: [GITHUB_TOKEN, GH_TOKEN], value: ghp_keystile_placeholder }
allow:
  - name: list-refs
    request: GET /*/*/info/refs
    query: { service: git-upload-pack }
  - name: fetch
    request: POST /*/*/git-upload-pack
  # These only redirect to the hosts of github-downloads. With a token, the redirect would carry
  # a credential of its own.
  - name: archives
    request: GET /*/*/{archive,raw}/**
    auth: none
  - name: release-assets
    request: GET /*/*/releases/{download,latest}/**
    auth: none
deny:
  - name: no-login
    request: ANY /login/**
    message: This endpoint hands out credentials, which must stay outside the sandbox.
