# No `replicas`: keda.yaml sets them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coordinator-worker
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: coordinator-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: coordinator-worker}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75 # longer than --grace
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      # With slots per host, a pod adds slots only on another node. With declared_hosts_only, also
      # give it a nodeSelector for those nodes.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: coordinator-worker}
      containers:
        - name: worker
          image: example.com/myapp:1.0.0
          args: [worker, "myapp.tasks:co", --concurrency, "8", --grace, 60s]
          env:
            - name: COORDINATOR_DSN
              valueFrom:
                secretKeyRef: {name: coordinator, key: worker-dsn}
            # Pods that all see their node's GPUs share its slots. If each pod is given GPUs of its
            # own (a limit of nvidia.com/gpu), remove this: it is then a host, and numbers them from 0.
            - name: COORDINATOR_HOST
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
