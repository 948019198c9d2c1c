name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # The tests need Debian 12's packages, and make namespaces and containers of their own.
      - name: .ci/run
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          docker run --rm --privileged --volume /tmp \
            --volume "$PWD:/checkout:ro" --volume "$(command -v micromamba):/usr/local/bin/micromamba:ro" \
            rust:1-bookworm sh -ec '
              git config --global --add safe.directory "*"
              git clone --quiet /checkout /keystile
              rustup component add clippy rustfmt
              /keystile/.ci/run'
