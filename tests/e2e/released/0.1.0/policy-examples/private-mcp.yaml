# An issue tracker's MCP server on a private network. The agent sees only the tools below and never
# holds the server's token. Once it has used the tracker, the public web is closed to it.
version: 1

secrets:
  tracker: { env: TRACKER_TOKEN }

services:
  tracker:
    hosts: [mcp.corp.example]
    secret: tracker
    upstream: { networks: [10.20.0.0/16] }
    allow:
      # GET opens the server's event stream, and DELETE ends a session.
      - name: read
        request: GET|POST|DELETE /mcp
        mcp: { tools: [search_*, get_issue], arguments: { project: "${project}" } }
    ask:
      - name: write
        request: POST /mcp
        mcp: { tools: create_issue, arguments: { project: "${project}" } }
        message: The agent wants to file an issue.
    deny:
      - name: no-people
        request: POST /mcp
        mcp: { tools: search_people }
        message: The staff directory is closed to agents.

  docs:
    hosts: [docs.example.com]
    auth: none
    allow: [GET /**]
    deny:
      - name: not-after-tracker
        request: ANY /**
        after: tracker
        message: You have read internal issues, so public sites are closed. Read them first next time.

# keystile sandbox create --role triage --param project=app
roles:
  triage:
    services: [tracker, docs]
    params: [project]
    lifetime: 2h
    limits: { requests: 600, per: 1m }

tests:
  - request: POST https://mcp.corp.example/mcp
    params: { project: app }
    data: { id: 1, method: tools/call, params: { name: get_issue, arguments: { project: app } } }
    expect: allow
  - request: POST https://mcp.corp.example/mcp
    params: { project: app }
    data: { id: 1, method: tools/call, params: { name: get_issue, arguments: { project: payroll } } }
    expect: deny
  - request: POST https://mcp.corp.example/mcp
    params: { project: app }
    data: { id: 1, method: tools/call, params: { name: create_issue, arguments: { project: app } } }
    expect: ask
  - request: POST https://mcp.corp.example/mcp
    params: { project: app }
    data: { id: 1, method: tools/call, params: { name: search_people, arguments: { project: app } } }
    expect: deny
    rule: tracker.no-people
  - { request: GET https://docs.example.com/, params: { project: app }, expect: allow }
  - { request: GET https://docs.example.com/, params: { project: app }, after: tracker, expect: deny }
