version: 1

secrets:
  anthropic: { env: ANTHROPIC_API_KEY }

services:
  anthropic: { preset: anthropic, secret: anthropic }
