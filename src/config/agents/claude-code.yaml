# claude-code
programs: [claude]
services:
  claude-code:
    preset: anthropic
