version: 1

secrets:
  anthropic: { file: /run/secrets/keystile/anthropic }

services:
  anthropic: { preset: anthropic, secret: anthropic }
