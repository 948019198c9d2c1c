# An agent with a gateway of its own. The pod template works in a Deployment too, with
# `restartPolicy: Always`. Needs Kubernetes 1.29 or later.
apiVersion: batch/v1
kind: Job
metadata:
  name: agent
spec:
  backoffLimit: 0
  template:
    metadata:
      annotations:
        # A cloud's workload identity is mounted in every container that is not named here. List
        # all but the gateway, and any that you add.
        eks.amazonaws.com/skip-containers: agent,firewall,trust
        azure.workload.identity/skip-containers: agent;firewall;trust
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # A Service's variables, such as KEYSTILE_DNS_PORT, could be taken for settings.
      enableServiceLinks: false
      shareProcessNamespace: false
      # Every name gets an answer, so with more dots the first search domain would always win.
      dnsConfig:
        options: [{ name: ndots, value: "1" }]
      securityContext:
        runAsNonRoot: true
        # Never 31280: that is the gateway's, which the firewall lets out.
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: { type: RuntimeDefault }

      initContainers:
        # First, so that nothing in the pod ever runs without the rules.
        - name: firewall
          image: keystile
          args: [firewall, --apply, --gateway-uid=31280]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [NET_ADMIN] }
          resources: &small
            requests: { cpu: 10m, memory: 16Mi }
            limits: { memory: 64Mi }

        # A native sidecar: it starts before the agent, stops after it, and lets the Job finish.
        - name: gateway
          image: keystile
          restartPolicy: Always
          args:
            - serve
            - --admin=0.0.0.0:9901
            # The agent is another user, and only this pod can reach its loopback.
            - --allow-anonymous
            # SIGTERM comes once the agent has ended or used up the grace period, and SIGKILL may
            # follow in 2 s. That time is for revoking leases.
            - --drain-timeout=0s
            - --transparent=127.0.0.1:3129
            - --dns-listen=127.0.0.1:3153
            # Remove these two if IPv6 is turned off on your nodes.
            - --transparent=[::1]:3129
            - --dns-listen=[::1]:3153
          ports:
            - { name: admin, containerPort: 9901 }
          startupProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 1
            failureThreshold: 60
          securityContext: &gateway
            runAsUser: 31280
            runAsGroup: 31280
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: 50m, memory: 64Mi }
            limits: { memory: 512Mi }
          volumeMounts:
            - { name: policy, mountPath: /etc/keystile, readOnly: true }
            - { name: secrets, mountPath: /run/secrets/keystile, readOnly: true }
            - { name: state, mountPath: /var/lib/keystile }

        # Hands the agent the CA's certificate, and not the key that lies beside it.
        - name: trust
          image: keystile
          command: [busybox, cp, ca-bundle.pem, ca-bundle.jks, /var/lib/keystile-trust]
          workingDir: /var/lib/keystile
          securityContext: *gateway
          resources: *small
          volumeMounts:
            - { name: state, mountPath: /var/lib/keystile, readOnly: true }
            - { name: trust, mountPath: /var/lib/keystile-trust }

      containers:
        - name: agent
          image: agent
          envFrom:
            - configMapRef: { name: agent-env }
          # These keep the agent from taking the gateway's uid or changing the rules.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: trust, mountPath: /etc/keystile, readOnly: true }

      volumes:
        - { name: policy, configMap: { name: keystile-policy } }
        - { name: secrets, secret: { secretName: keystile-secrets } }
        - { name: state, emptyDir: { medium: Memory, sizeLimit: 64Mi } }
        - { name: trust, emptyDir: { sizeLimit: 8Mi } }
