{{- if not (or .Values.auditKeySecret.name (include "keystile.caFromVolume" .)) }}
{{- $name := printf "%s-audit-key" (include "keystile.name" .) }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "keystile.labels" . | nindent 4 }}
  annotations:
    # Old logs are verified with it.
    helm.sh/resource-policy: keep
data:
  audit.key: {{ dig "data" "audit.key" (genPrivateKey "ed25519" | b64enc) $kept | quote }}
{{- end }}
