apiVersion: v1
kind: Service
metadata: {{- include "keystile.metadata" . | nindent 2 }}
spec:
  {{- with .Values.service.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  {{- if .Values.service.ipv6 }}
  ipFamilyPolicy: PreferDualStack
  {{- end }}
  selector: {{- include "keystile.selector" . | nindent 4 }}
  ports:
    - { name: proxy, port: 3128, targetPort: proxy }
    - { name: admin, port: 9901, targetPort: admin }
