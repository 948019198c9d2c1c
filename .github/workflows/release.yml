name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash # With pipefail.

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # On Debian 12, so that the binary runs on its C library and on any later one.
      - name: scripts/release
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          docker run --rm --privileged --volume "$PWD:/keystile" --workdir /keystile rust:1-bookworm sh -ec '
            apt-get update
            apt-get install --yes bubblewrap iproute2 nginx pgbouncer postgresql procps
            rustup component add llvm-tools
            git config --global --add safe.directory /keystile
            scripts/release'
          sudo chown -R "$USER" dist
          test "$(dist/keystile --version)" = "keystile ${GITHUB_REF_NAME#v}"
      - name: Image
        run: |
          version=${GITHUB_REF_NAME#v}
          docker build --file deploy/Dockerfile --target prebuilt --tag "localhost/keystile:$version" .
          docker save "localhost/keystile:$version" | gzip >"dist/keystile-$version-image-$(uname -m).tar.gz"
          mv dist/DEPENDENCIES.txt "dist/DEPENDENCIES-$(uname -m).txt"
          rm dist/keystile dist/SHA256SUMS
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Attach the files to the tag
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- keystile* DEPENDENCIES* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See CHANGELOG.md." -- *
