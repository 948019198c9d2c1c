# opencode
programs: [opencode]
services:
  opencode:
    hosts: [models.dev]
    allow: [GET /]
