# Runners reach only the service. No `replicas`: keda.yaml sets them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coordinator-runner
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: coordinator-runner}
  template:
    metadata:
      labels: {app.kubernetes.io/name: coordinator-runner}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Scaling down may pick a busy pod, whose job then has --grace to finish, and a
      # shell command its stop_grace after that.
      terminationGracePeriodSeconds: 620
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
            matchLabels: {app.kubernetes.io/name: coordinator-runner}
      containers:
        - name: runner
          image: example.com/myapp:1.0.0
          args: [runner, "myapp.tasks:co", --labels, linux, --grace, 10m]
          env:
            - {name: COORDINATOR_URL, value: "http://coordinator:8080"}
            - name: COORDINATOR_API_TOKEN
              valueFrom:
                secretKeyRef: {name: coordinator, key: runner-token}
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
