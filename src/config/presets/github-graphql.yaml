# GitHub GraphQL API: queries and no mutations, which is what gh's read commands use
hosts: [api.github.com]
inject: bearer
placeholder: { env: [GITHUB_TOKEN, GH_TOKEN], value: ghp_keystile_placeholder }
strip: { query: [access_token, client_secret] }
mask_fields: [tempCloneToken]
allow:
  - name: query
    request: POST /graphql
    graphql: { operation: query }
