# opencode with an Anthropic, OpenAI or Gemini API key
programs: [opencode]
vendors: [anthropic, openai, gemini]
services:
  # Its search tools download ripgrep unless `rg` is on PATH.
  opencode:
    hosts: [github.com]
    auth: none
    allow:
      - { name: ripgrep, request: GET /BurntSushi/ripgrep/releases/download/*/* }
  opencode-assets:
    hosts: [release-assets.githubusercontent.com]
    auth: none
    allow:
      # The number is the id of ripgrep's repository.
      - { name: ripgrep, request: GET /github-production-release-asset/53631945/* }
variables:
  OPENCODE_DISABLE_AUTOUPDATE: "1"
  # It has a list of models built in.
  OPENCODE_DISABLE_MODELS_FETCH: "1"
defaults:
  # It would take the placeholder of a GitHub or Hugging Face service for a model vendor's key.
  .config/opencode/opencode.json: |
    {
      "$schema": "https://opencode.ai/config.json",
      "disabled_providers": ["github-copilot", "github-models", "huggingface"]
    }
quiet:
  # At each start it asks the user's npm registry for a library that only plugins need.
  - "**/**/@opencode-ai%2fplugin"
  # Grammars for syntax highlighting.
  - github.com/**/tree-sitter-*.wasm
  - github.com/*/*/raw/**/highlights.scm
  - raw.githubusercontent.com/**/{highlights,injections,locals}.scm
