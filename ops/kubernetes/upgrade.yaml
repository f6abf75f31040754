# For this folder, put in your own images and task module, and make a Secret `coordinator` with the
# keys owner-dsn, admin-dsn, worker-dsn, reader-dsn and runner-token.
#
# Run this Job to the end before each rollout. It deletes itself, so it can be applied again.
apiVersion: batch/v1
kind: Job
metadata:
  name: coordinator-upgrade
spec:
  backoffLimit: 3
  ttlSecondsAfterFinished: 60
  template:
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: upgrade
          image: example.com/coordinator:0.2.0
          args: [db, upgrade]
          env:
            - name: COORDINATOR_DSN
              valueFrom:
                secretKeyRef: {name: coordinator, key: owner-dsn}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
