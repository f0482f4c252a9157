# An agent, and beside it a daemon that runs its commands. They share /workspace and their loopback.
# The daemon's container has only the token's hash, and none of the agent's secrets.
#   kubectl create secret generic envd-token --from-file=token
#   kubectl create configmap envd-tokens --from-file=tokens.json
apiVersion: v1
kind: Pod
metadata:
  name: agent
spec:
  automountServiceAccountToken: false
  securityContext: { runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001 }
  initContainers:
    - name: envd
      image: your-tools-with-envd
      # This makes it a sidecar, which starts before the agent and stops after it.
      restartPolicy: Always
      command: [envd, serve, --listen, "127.0.0.1:7447", --tokens, /etc/envd/tokens.json, --device-id, sidecar]
      workingDir: /workspace
      securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false }
      startupProbe:
        exec: { command: [envd, health, "127.0.0.1:7447"] }
        periodSeconds: 1
        timeoutSeconds: 5
        failureThreshold: 60
      volumeMounts:
        - { name: workspace, mountPath: /workspace }
        - { name: output, mountPath: /tmp }
        - { name: tokens, mountPath: /etc/envd }
  containers:
    - name: agent
      image: your-agent
      env:
        - { name: EIP_TARGET, value: "http://127.0.0.1:7447" }
      volumeMounts:
        - { name: workspace, mountPath: /workspace }
        - { name: token, mountPath: /run/secrets/envd }
  volumes:
    - { name: workspace, emptyDir: {} }
    - { name: output, emptyDir: {} }
    - { name: tokens, configMap: { name: envd-tokens } }
    - { name: token, secret: { secretName: envd-token } }
