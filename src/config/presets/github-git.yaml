# git clone and fetch from github.com (no push), and its links to downloads
hosts: [github.com]
inject: { basic: x-access-token }
placeholder: { env: [GITHUB_TOKEN, GH_TOKEN], value: ghp_keystile_placeholder }
allow:
  - name: fetch
    request: GET|POST /*/*/{info/refs,git-upload-pack,git-receive-pack,info/lfs/objects/batch}
    git: { fetch: true }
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
