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
    metadata:
      annotations:
        # A cloud's workload identity is mounted in every container that is not named here.
        eks.amazonaws.com/skip-containers: agent,confined
        azure.workload.identity/skip-containers: agent;confined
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
      initContainers:
        # Some network plugins, such as that of EKS, let a new pod out until they have applied its
        # NetworkPolicy. This holds the agent back until the gateway answers and the API server,
        # which any unconfined pod reaches, has failed to three times in a row.
        - name: confined
          image: localhost/keystile:dev
          command:
            - busybox
            - sh
            - -uc
            - |
              reaches() { busybox nc -w 1 "$1" "$2" -e busybox true 2>/dev/null; }
              closed=0
              for try in `busybox seq "$TRIES"`; do
                if reaches keystile 3128 && ! reaches "$KUBERNETES_SERVICE_HOST" "$KUBERNETES_SERVICE_PORT"
                then closed=`busybox expr "$closed" + 1`
                else closed=0
                fi
                [ "$closed" = 3 ] && exit 0
                busybox sleep 0.3
              done
              echo "the gateway does not answer, or the NetworkPolicy does not confine this pod" >&2
              exit 1
          env:
            - { name: TRIES, value: "200" }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: 10m, memory: 16Mi }
            limits: { memory: 64Mi }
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
