# promtool test rules alerts.test.yaml
# Each alert is quiet at 25 minutes, and fires at 60.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: up{job="keystile",instance="a"}
        values: 1x29 0x60
      - series: keystile_build_info{job="keystile",instance="a"}
        values: 1x29
      - series: up{job="other",instance="b"}
        values: 0x90
    alert_rule_test:
      - { alertname: KeystileDown, eval_time: 25m }
      - alertname: KeystileDown
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, instance: a, severity: critical }
            exp_annotations: { summary: "The gateway does not answer." }
  - interval: 1m
    input_series:
      - series: keystile_audit_healthy{job="keystile",instance="a"}
        values: 1x29 0x60
    alert_rule_test:
      - { alertname: KeystileAuditLogFailing, eval_time: 25m }
      - alertname: KeystileAuditLogFailing
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, instance: a, severity: critical }
            exp_annotations: { summary: "The audit log cannot be written, so every request is refused." }
  - interval: 1m
    input_series:
      - series: keystile_sandboxes_stale{job="keystile",instance="a"}
        values: 0x29 1x60
    alert_rule_test:
      - { alertname: KeystileStoreUnreachable, eval_time: 25m }
      - alertname: KeystileStoreUnreachable
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, instance: a, severity: critical }
            exp_annotations: { summary: "The store cannot be read, so sandboxes are refused." }
  - interval: 1m
    input_series:
      - series: keystile_leaks_total{job="keystile",instance="a",service="git"}
        values: _x54 1x30
    alert_rule_test:
      - { alertname: KeystileLeakDetected, eval_time: 25m }
      - alertname: KeystileLeakDetected
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, instance: a, service: git, severity: critical }
            exp_annotations: { summary: "A sandbox tried to send a secret to git." }
  - interval: 1m
    input_series:
      - series: keystile_leases_failing{job="keystile",instance="a",secret="llm"}
        values: 0x29 1x60
    alert_rule_test:
      - { alertname: KeystileSecretFailing, eval_time: 25m }
      - alertname: KeystileSecretFailing
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, instance: a, secret: llm, severity: warning }
            exp_annotations: { summary: "The secret llm cannot be refreshed." }
  - interval: 1m
    input_series:
      - series: keystile_masked_total{job="keystile",instance="a",service="git"}
        values: 1x54 2x30
    alert_rule_test:
      - { alertname: KeystileSecretEchoed, eval_time: 25m }
      - alertname: KeystileSecretEchoed
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, instance: a, service: git, severity: warning }
            exp_annotations: { summary: "A reply from git held a secret, which was masked." }
  - interval: 1m
    input_series:
      - series: keystile_policy_stale{job="keystile",instance="a"}
        values: 0x29 1x60
    alert_rule_test:
      - { alertname: KeystilePolicyBroken, eval_time: 25m }
      - alertname: KeystilePolicyBroken
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, instance: a, severity: warning }
            exp_annotations: { summary: "The policy on disk, or a file that it includes, is broken; standard error says what is in force." }
  - interval: 1m
    input_series:
      - series: keystile_policy_info{job="keystile",instance="a",sha256="1"}
        values: 1x90
      - series: keystile_policy_info{job="keystile",instance="b",sha256="2"}
        values: _x30 1x60
    alert_rule_test:
      - { alertname: KeystilePoliciesDiffer, eval_time: 25m }
      - alertname: KeystilePoliciesDiffer
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, severity: warning }
            exp_annotations: { summary: "Replicas enforce different policies." }
  - interval: 1m
    input_series:
      - series: keystile_ca_expiry_timestamp_seconds{job="keystile",instance="a"}
        values: 2593800x90
    alert_rule_test:
      - { alertname: KeystileCAExpiring, eval_time: 25m }
      - alertname: KeystileCAExpiring
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, instance: a, severity: warning }
            exp_annotations: { summary: "The CA expires within 30 days." }
  - interval: 1m
    input_series:
      - series: keystile_requests_total{job="keystile",instance="a",role="ci",code=""}
        values: 0+600x90
      - series: keystile_requests_total{job="keystile",instance="a",role="ci",code="denied"}
        values: 0+100x29 4000+900x60
    alert_rule_test:
      - { alertname: KeystileManyRefusals, eval_time: 25m }
      - alertname: KeystileManyRefusals
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, role: ci, severity: warning }
            exp_annotations: { summary: "Most requests of a role are refused." }
  - interval: 1m
    input_series:
      - series: keystile_approvals_waiting{job="keystile",instance="a"}
        values: 0x29 1x60
    alert_rule_test:
      - { alertname: KeystileApprovalsWaiting, eval_time: 25m }
      - alertname: KeystileApprovalsWaiting
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, severity: warning }
            exp_annotations: { summary: "Requests have been waiting for approval for 10 minutes." }
  - interval: 1m
    input_series:
      - series: keystile_limit_used_ratio{job="keystile",instance="a",limit="spend"}
        values: 0.5x29 0.95x60
    alert_rule_test:
      - { alertname: KeystileBudgetNearlySpent, eval_time: 25m }
      - alertname: KeystileBudgetNearlySpent
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, limit: spend, severity: warning }
            exp_annotations: { summary: "A shared spend budget is over 90% used." }
  - interval: 1m
    input_series:
      - series: keystile_handshake_failures_total{job="keystile",instance="a"}
        values: 0x29 60+60x60
    alert_rule_test:
      - { alertname: KeystileHandshakesFailing, eval_time: 25m }
      - alertname: KeystileHandshakesFailing
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, instance: a, severity: warning }
            exp_annotations: { summary: "Clients keep failing the TLS handshake." }
  - interval: 1m
    input_series:
      - series: keystile_store_lost{job="keystile",instance="a"}
        values: 0x29 1x60
    alert_rule_test:
      - { alertname: KeystileStoreLostData, eval_time: 25m }
      - alertname: KeystileStoreLostData
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, instance: a, severity: critical }
            exp_annotations: { summary: "The store came back empty or older, and what needs it is refused." }
  - interval: 1m
    input_series:
      - series: keystile_store_unsaved{job="keystile",instance="a"}
        values: 0x29 1x60
    alert_rule_test:
      - { alertname: KeystileStoreUnwritable, eval_time: 25m }
      - alertname: KeystileStoreUnwritable
        eval_time: 60m
        exp_alerts:
          - exp_labels: { job: keystile, instance: a, severity: critical }
            exp_annotations: { summary: "A revocation or block cannot be stored." }
