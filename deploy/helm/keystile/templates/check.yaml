{{- if .Values.checkPolicy }}
{{- $name := printf "%s-check" (include "keystile.name" . | trunc 50) }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $maps := dict "policy" (include "keystile.policyFiles" .) }}
{{- with .Values.teams }}{{ $_ := set $maps "teams" (toYaml .) }}{{ end }}
{{- range $part, $data := $maps }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-{{ $part }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "keystile.labels" $ | nindent 4 }}
  annotations: {{- merge (dict "helm.sh/hook-weight" "-1") $hook | toYaml | nindent 4 }}
data: {{- $data | nindent 2 }}
---
{{- end }}
# Helm changes nothing else unless this succeeds. A Job that fails stays, with the errors in its log.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "keystile.labels" . | nindent 4 }}
  annotations: {{- toYaml $hook | nindent 4 }}
spec:
  backoffLimit: 0
  template:
    metadata:
      # Not the gateway's, or its Service would send traffic here.
      labels: {{- merge (dict "app.kubernetes.io/name" "keystile-check") .Values.podLabels .Values.commonLabels | toYaml | nindent 8 }}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 31280
        runAsGroup: 31280
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: check
          image: {{ quote .Values.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [check]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - { name: policy, mountPath: /etc/keystile, readOnly: true }
            - { name: state, mountPath: /var/lib/keystile }
            {{- if .Values.teams }}
            - { name: teams, mountPath: /etc/keystile/teams, readOnly: true }
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - { name: state, emptyDir: {} }
        {{- range $part, $_ := $maps }}
        - { name: {{ $part }}, configMap: { name: {{ $name }}-{{ $part }} } }
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
