{{- include "keystile.check" . }}
{{- $any := ternary "[::]" "0.0.0.0" .Values.service.ipv6 }}
{{- $scheme := empty .Values.adminTls.secretName | ternary "HTTP" "HTTPS" }}
{{- $password := .Values.store.passwordSecret }}
{{- $ca := include "keystile.caFromVolume" . | empty | ternary (include "keystile.caSecret" .) "" }}
{{- $auditKey := .Values.auditKeySecret }}
{{- if not (or $auditKey.name (include "keystile.caFromVolume" .)) }}
{{- $auditKey = dict "name" (printf "%s-audit-key" (include "keystile.name" .)) "key" "audit.key" }}
{{- end }}
{{- $leaseKey := .Values.store.leaseKeySecret }}
{{- if and .Values.store.url (not $leaseKey.name) }}
{{- $leaseKey = dict "name" (printf "%s-shared-key" (include "keystile.name" .)) "key" "lease-key" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "keystile.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if .Values.store.url }}
    type: RollingUpdate
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
    {{- else }}
    # Two pods at once would not share their state.
    type: Recreate
    {{- end }}
  selector:
    matchLabels: {{- include "keystile.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "keystile.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      serviceAccountName: {{ include "keystile.name" . }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      # A Service's variables, such as KEYSTILE_PORT, could be taken for settings.
      enableServiceLinks: false
      # 5 s of preStop, the drain, then time to revoke leases and close the store.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 25 }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "keystile.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 31280
        runAsGroup: 31280
        fsGroup: 31280
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: gateway
          image: {{ required "image is required: build deploy/Dockerfile and push it where the cluster can pull it" .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - serve
            - --listen={{ $any }}:3128
            - --admin={{ $any }}:9901
            - --drain-timeout={{ int .Values.drainSeconds }}s
            {{- if $auditKey.name }}
            - --audit-key=/run/keystile/audit/{{ $auditKey.key }}
            {{- end }}
            {{- if .Values.allowAnonymous }}
            - --allow-anonymous
            {{- end }}
            {{- if $ca }}
            - --ca-cert=/run/keystile/ca/tls.crt
            - --ca-key=/run/keystile/ca/tls.key
            {{- end }}
            {{- if .Values.tls.secretName }}
            - --tls-cert=/run/keystile/tls/tls.crt
            - --tls-key=/run/keystile/tls/tls.key
            {{- end }}
            {{- if .Values.adminTls.secretName }}
            - --admin-tls-cert=/run/keystile/admin-tls/tls.crt
            - --admin-tls-key=/run/keystile/admin-tls/tls.key
            {{- end }}
            {{- with $url := .Values.store.url }}
            {{- if $password.name }}
            {{- $url = printf "%s%spassword_file=/run/keystile/store/%s" $url (contains "?" $url | ternary "&" "?") $password.key }}
            {{- end }}
            {{- if $.Values.store.clientCert.secretName }}
            {{- $url = printf "%s%sclient_cert=/run/keystile/store-tls/tls.crt&client_key=/run/keystile/store-tls/tls.key" $url (contains "?" $url | ternary "&" "?") }}
            {{- end }}
            - {{ printf "--store=%s" $url | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: KEYSTILE_GATEWAY_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          envFrom: {{- toYaml .Values.extraEnvFrom | nindent 12 }}
          ports:
            - { name: proxy, containerPort: 3128 }
            - { name: admin, containerPort: 9901 }
          startupProbe:
            httpGet: { path: /healthz, port: admin, scheme: {{ $scheme }} }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: admin, scheme: {{ $scheme }} }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /healthz, port: admin, scheme: {{ $scheme }} }
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # New connections still arrive until every node has dropped this pod from the Service.
            preStop:
              exec: { command: [busybox, sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources: {{- toYaml .Values.resources | nindent 12 }}
          {{- $secrets := dict }}
          {{- range $index, $name := .Values.secrets }}
          {{- $_ := set $secrets (printf "secret-%d" $index) (list $name (printf "/run/secrets/%s" $name)) }}
          {{- end }}
          {{- range $volume, $name := dict "ca" $ca "audit" $auditKey.name "tls" .Values.tls.secretName "admin-tls" .Values.adminTls.secretName "store" $password.name "store-tls" .Values.store.clientCert.secretName }}
          {{- if $name }}
          {{- $_ := set $secrets $volume (list $name (printf "/run/keystile/%s" $volume)) }}
          {{- end }}
          {{- end }}
          volumeMounts:
            - { name: policy, mountPath: /etc/keystile, readOnly: true }
            - { name: state, mountPath: /var/lib/keystile }
            {{- if $leaseKey.name }}
            - { name: lease-key, mountPath: /var/lib/keystile/lease-key, subPath: lease-key, readOnly: true }
            {{- end }}
            {{- range $volume, $secret := $secrets }}
            - { name: {{ $volume }}, mountPath: {{ last $secret | quote }}, readOnly: true }
            {{- end }}
            {{- if .Values.teams }}
            - { name: teams, mountPath: /etc/keystile/teams, readOnly: true }
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- if .Values.teams }}
        - name: teams
          configMap:
            name: {{ include "keystile.name" . }}-teams
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
        - name: policy
          configMap:
            name: {{ include "keystile.name" . }}
        - name: state
          {{- if include "keystile.persistent" . }}
          persistentVolumeClaim:
            claimName: {{ include "keystile.name" . }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- if $leaseKey.name }}
        - name: lease-key
          secret:
            secretName: {{ quote $leaseKey.name }}
            defaultMode: 0440
            # So that a Secret without this key stops the pod, and does not mount as a folder.
            items: [{ key: {{ quote $leaseKey.key }}, path: lease-key }]
        {{- end }}
        {{- range $volume, $secret := $secrets }}
        - name: {{ $volume }}
          secret: { secretName: {{ first $secret | quote }}, defaultMode: 0440 }
        {{- end }}
