# Runs an agent whose key stays at your gateway. See docs/platforms.md.
name: agent
on: workflow_dispatch
permissions:
  contents: read
  id-token: write
jobs:
  agent:
    # The runner has `keystile`, the agent, and the gateway's ca-bundle.pem in /etc/keystile.
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Run the agent
        run: |
          curl -sSf -H "Authorization: Bearer $ACTIONS_ID_TOKEN_REQUEST_TOKEN" \
            "$ACTIONS_ID_TOKEN_REQUEST_URL&audience=keystile" | jq -r .value > "$RUNNER_TEMP/jwt"
          variables=$(keystile sandbox create --admin https://gateway.example:9901 --jwt-file "$RUNNER_TEMP/jwt" \
            --ttl 1h --format shell --bundle-path /etc/keystile/ca-bundle.pem)
          rm "$RUNNER_TEMP/jwt"
          # With these, the agent could get OIDC tokens for your cloud too.
          unset ACTIONS_ID_TOKEN_REQUEST_TOKEN ACTIONS_ID_TOKEN_REQUEST_URL
          eval "$variables"
          claude -p "Review the last commit"
