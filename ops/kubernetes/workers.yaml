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
      containers:
        - name: worker
          image: example.com/myapp:1.0.0
          args: [worker, "myapp.tasks:co", --concurrency, "8", --grace, 60s]
          env:
            - name: COORDINATOR_DSN
              valueFrom:
                secretKeyRef: {name: coordinator, key: worker-dsn}
            # Per-host slots belong to the node, and not to the pod.
            - name: COORDINATOR_HOST
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
