# What to do about each alert is in docs/monitoring.md.
groups:
  - name: keystile
    rules:
      - alert: KeystileDown
        expr: up == 0 and on (job, instance) last_over_time(keystile_build_info[1d])
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The gateway does not answer."
      - alert: KeystileAuditLogFailing
        expr: keystile_audit_healthy == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The audit log cannot be written, so every request is refused."
      - alert: KeystileStoreUnreachable
        expr: keystile_sandboxes_stale == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The store cannot be read, so sandboxes are refused."
      - alert: KeystileStoreLostData
        expr: keystile_store_lost == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The store came back empty or older, and what needs it is refused."
      - alert: KeystileStoreUnwritable
        expr: keystile_store_unsaved > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A revocation or block cannot be stored."
      - alert: KeystileLeakDetected
        # A counter that is new has not increased, but counts all the same.
        expr: |
          increase(keystile_leaks_total[10m]) > 0
          or (keystile_leaks_total > 0 unless keystile_leaks_total offset 10m)
        labels: { severity: critical }
        annotations:
          summary: "A sandbox tried to send a secret to {{ $labels.service }}."
      - alert: KeystileSecretFailing
        expr: keystile_leases_failing > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The secret {{ $labels.secret }} cannot be refreshed."
      - alert: KeystileSecretEchoed
        # A counter that is new has not increased, but counts all the same.
        expr: |
          increase(keystile_masked_total[10m]) > 0
          or (keystile_masked_total > 0 unless keystile_masked_total offset 10m)
        labels: { severity: warning }
        annotations:
          summary: "A reply from {{ $labels.service }} held a secret, which was masked."
      - alert: KeystilePolicyBroken
        expr: keystile_policy_stale == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The policy on disk, or a file that it includes, is broken; standard error says what is in force."
      - alert: KeystilePoliciesDiffer
        expr: count by (job) (count by (job, sha256) (keystile_policy_info)) > 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Replicas enforce different policies."
      - alert: KeystileCAExpiring
        expr: keystile_ca_expiry_timestamp_seconds - time() < 30 * 86400
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The CA expires within 30 days."
      - alert: KeystileManyRefusals
        expr: |
          sum by (job, role) (rate(keystile_requests_total{code!=""}[5m])) > 1
          and sum by (job, role) (rate(keystile_requests_total{code!=""}[5m]))
            > sum by (job, role) (rate(keystile_requests_total[5m])) / 2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Most requests of a role are refused."
      - alert: KeystileApprovalsWaiting
        expr: max by (job) (keystile_approvals_waiting) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Requests have been waiting for approval for 10 minutes."
      - alert: KeystileBudgetNearlySpent
        expr: max by (job, on, limit, per) (keystile_limit_used_ratio{limit=~"spend|tokens"}) > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A shared {{ $labels.limit }} budget is over 90% used."
      - alert: KeystileHandshakesFailing
        expr: rate(keystile_handshake_failures_total[5m]) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Clients keep failing the TLS handshake."
