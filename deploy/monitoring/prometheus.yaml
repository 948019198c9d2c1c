# For the Compose profile.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: keystile
    static_configs:
      - targets: ["gateway:9901"]
