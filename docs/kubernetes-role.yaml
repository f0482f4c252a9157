# All that the `kubernetes` provider needs, in the namespace of its Pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: eip
rules:
  - apiGroups: [""]
    resources: [pods]
    # Only `eip env list --all` and `prune` need `list`.
    verbs: [create, delete, get, list, watch]
  # An exec over WebSocket is a `get`. Newer clusters demand `create` too.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
