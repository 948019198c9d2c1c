version: 1

secrets:
  anthropic: { file: /run/credentials/keystile.service/anthropic }

services:
  anthropic: { preset: anthropic, secret: anthropic }
