# gemini-cli
programs: [gemini]
services:
  gemini-cli:
    preset: gemini
