# An agent that uses the Helm chart's gateway, and logs in with a token bound to its pod.
apiVersion: batch/v1
kind: Job
metadata:
  name: agent
spec:
  backoffLimit: 0
  # The token is read once, so it has to outlast the Job.
  activeDeadlineSeconds: 3600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # The NetworkPolicy allows no DNS. Give the address of the gateway's Service here.
      hostAliases:
        - { ip: 10.96.0.128, hostnames: [keystile] }
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: agent
          image: localhost/agent:dev
          command:
            - sh
            - -ec
            - |
              proxy="http://pod:`cat /run/keystile/token`@keystile:3128"
              export HTTPS_PROXY="$proxy" https_proxy="$proxy" HTTP_PROXY="$proxy" http_proxy="$proxy"
              exec "$@"
            - sh
          args: [your-agent]
          env:
            - { name: ANTHROPIC_API_KEY, value: sk-ant-api03-keystile-placeholder }
            - { name: SSL_CERT_FILE, value: &ca /etc/keystile/ca.pem }
            - { name: GIT_SSL_CAINFO, value: *ca }
            - { name: REQUESTS_CA_BUNDLE, value: *ca }
            - { name: NODE_EXTRA_CA_CERTS, value: *ca }
            - { name: NODE_USE_ENV_PROXY, value: "1" }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: trust, mountPath: /etc/keystile, readOnly: true }
            - { name: token, mountPath: /run/keystile, readOnly: true }
      volumes:
        - { name: trust, configMap: { name: keystile-ca } }
        - name: token
          projected:
            sources:
              - serviceAccountToken: { audience: keystile, path: token, expirationSeconds: 3900 }
