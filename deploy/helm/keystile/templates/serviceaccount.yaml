# It is given no role. Its token reads the cluster's public keys, and can log in to Vault.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "keystile.metadata" . | nindent 2 }}
  annotations: {{- toYaml .Values.serviceAccountAnnotations | nindent 4 }}
