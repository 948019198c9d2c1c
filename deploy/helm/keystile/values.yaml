# Required: an image built from deploy/Dockerfile, with its tag or digest.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Required: the policy's text, as from --set-file policy=keystile.yaml. A change needs no restart.
policy: ""
# The teams' files, by name. The policy includes them as teams/NAME.
teams: {}
# The text of a boundary, which holds whatever the policy says.
boundary: ""
# Before each install and upgrade, a Job runs `keystile check` on these, and Helm stops if it fails.
checkPolicy: true
# More files to put beside it, by name, such as a `ca_file`. Not for secrets.
files: {}
# Names of Secrets. The policy finds each key at /run/secrets/NAME/KEY.
secrets: []
# Serve a policy that has no `roles`. Whatever reaches the port can then use its secrets.
allowAnonymous: false

# More than one needs `store.url`, and brings a disruption budget.
replicas: 1

ca:
  # A Secret with the interception CA in tls.crt and tls.key. Default: one that the chart makes.
  secretName: ""
  # The chart's CAs. Agents trust them all, and the first signs. To rotate: [1, 2], [2, 1], [2].
  generations: [1]
  # More certificates for agents to trust, in PEM, such as the next or last CA of `secretName`.
  extraCertificates: ""
  # The ConfigMap with ca.pem, in each of the agents' namespaces.
  configMapName: keystile-ca
  # Use a CA and an audit key that the gateway makes on its volume. Default: if this release already
  # does, and under `helm template`.
  fromVolume: null

# A Secret with the Ed25519 key that signs the audit log. Default: one that the chart makes.
auditKeySecret:
  name: ""
  key: audit.key

store:
  # redis:// or rediss://, with no password. Default: the embedded store, on the volume.
  url: ""
  passwordSecret:
    name: ""
    key: password
  clientCert:
    # A Secret with tls.crt and tls.key, for a server that asks for a client certificate, as Valkey
    # with TLS does by default. For a private CA, put it in `files` and ?ca_file= in the URL.
    secretName: ""
  # A Secret that holds 32 or more random characters. With it, a pod can revoke the leases that a
  # lost one left in the store. Default: one that the chart makes.
  leaseKeySecret:
    name: ""
    key: lease-key

# The volume for the embedded store and a CA of the gateway's own. Unused with `store.url`.
persistence:
  enabled: true
  size: 1Gi
  storageClassName: ""

tls:
  # A Secret with tls.crt and tls.key, for TLS on the proxy port.
  secretName: ""

adminTls:
  # The same for the admin port. Set it if tokens for the admin API cross the network.
  secretName: ""

service:
  # A fixed address, for agents that have no DNS. Default: the cluster picks one.
  clusterIP: ""
  # Listen on IPv6 as well as IPv4.
  ipv6: false

networkPolicy:
  enabled: true
  agents:
    # Each must exist. Default: the release's namespace.
    namespaces: []
    # The labels of the pods there that may reach the gateway, and nothing else. Default: all pods.
    podLabels: {}
    # Also let them ask the cluster's DNS, through which they can send data out.
    allowDns: false
  # NetworkPolicy peers that may reach the admin port, such as Prometheus or an orchestrator.
  adminFrom: []

# Needs the Prometheus Operator, and Prometheus in `networkPolicy.adminFrom`.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
  # With `adminTls`: how Prometheus verifies it, such as `ca` and `serverName`.
  tlsConfig: {}

# The alerts, as a PrometheusRule for the Prometheus Operator.
prometheusRule:
  enabled: false
  labels: {}

# The dashboard, as a ConfigMap with the labels that Grafana's sidecar looks for.
grafanaDashboard:
  enabled: false
  labels: { grafana_dashboard: "1" }

# Time that open requests have to finish when a pod stops.
drainSeconds: 25

extraArgs: []
extraEnv: []
extraEnvFrom: []
extraVolumes: []
extraVolumeMounts: []
commonLabels: {}
podLabels: {}
priorityClassName: ""
serviceAccountAnnotations: {}
podAnnotations: {}
resources:
  requests: { cpu: 100m, memory: 128Mi }
  limits: { memory: 1Gi }
nodeSelector: {}
tolerations: []
affinity: {}
