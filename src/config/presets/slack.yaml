# Slack Web API: read channels, messages and people (no posting, no files)
hosts: [slack.com]
inject: bearer
placeholder: { env: SLACK_BOT_TOKEN, value: xoxb-keystile-placeholder }
strip: { query: [token], body: [token] }
# In Slack's API the HTTP method does not tell a read from a write, so each call is named.
allow:
  - name: whoami
    request: GET|POST /api/{auth.test,team.info,bots.info}
  - name: conversations
    request: GET|POST /api/conversations.{list,info,history,replies,members}
  - name: people
    request: GET|POST /api/users.{list,info,lookupByEmail,conversations}
  - name: messages
    request: GET|POST /api/{chat.getPermalink,reactions.get,pins.list}
deny:
  - name: no-tokens
    request: ANY /api/{oauth.*,openid.connect.token,tooling.tokens.*,apps.manifest.create,apps.auth.external.get}
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-socket-urls
    request: ANY /api/{apps.connections.open,rtm.connect,rtm.start}
    message: This endpoint hands out credentials, which must stay outside the sandbox.
  - name: no-administration
    request: ANY /api/{admin.*,auth.revoke,apps.uninstall}
    message: Administration is closed to sandboxes.
