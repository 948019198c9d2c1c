{{- if include "keystile.persistent" . }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "keystile.metadata" . | nindent 2 }}
  annotations:
    # It may hold the only copy of the CA.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.persistence.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .Values.persistence.size }}
{{- end }}
