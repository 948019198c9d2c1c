# Gemini CLI with a Gemini API key
programs: [gemini]
services:
  gemini-cli:
    preset: gemini
variables:
  GEMINI_SANDBOX: "false"
defaults:
  # It skips system settings that root does not own, so these are the user's.
  .gemini/settings.json: |
    {
      "general": { "enableAutoUpdate": false, "enableAutoUpdateNotification": false },
      "privacy": { "usageStatisticsEnabled": false },
      "security": { "auth": { "selectedType": "gemini-api-key" } }
    }
quiet:
  # Usage statistics, should a project's settings turn them on again.
  - play.googleapis.com/log
