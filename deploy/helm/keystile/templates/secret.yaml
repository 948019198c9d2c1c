{{- if and .Values.store.url (not .Values.store.leaseKeySecret.name) }}
{{- $name := printf "%s-shared-key" (include "keystile.name" .) }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name }}
# With one key, a pod can revoke the leases that a lost one left in the store.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "keystile.labels" . | nindent 4 }}
data:
  lease-key: {{ dig "data" "lease-key" (randAlphaNum 48 | b64enc) $kept | quote }}
{{- end }}
