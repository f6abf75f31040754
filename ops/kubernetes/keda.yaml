# Each query gives a number of pods. Both leave out jobs that have no slot to go to, since more pods
# would not start those. With slots per host a new node brings slots, unless its host must be declared.
# KEDA connects from its own namespace, so reader-dsn needs the database's full host name.
# While workers are scaled to zero, the servers fire schedules and release delayed jobs.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: coordinator-reader
spec:
  secretTargetRef:
    - {parameter: connection, name: coordinator, key: reader-dsn}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: coordinator-runner
spec:
  scaleTargetRef: {name: coordinator-runner}
  minReplicaCount: 0
  maxReplicaCount: 50
  pollingInterval: 5
  cooldownPeriod: 120
  triggers:
    - type: postgresql
      authenticationRef: {name: coordinator-reader}
      metadata:
        targetQueryValue: "1" # a runner runs one job at a time
        query: >-
          select coalesce(sum(admissible + running), 0) from coordinator.demand
          where workspace = 'default' and labels <@ '{linux}'
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: coordinator-worker
spec:
  scaleTargetRef: {name: coordinator-worker}
  minReplicaCount: 0
  maxReplicaCount: 20
  pollingInterval: 5
  cooldownPeriod: 120
  triggers:
    - type: postgresql
      authenticationRef: {name: coordinator-reader}
      metadata:
        targetQueryValue: "1"
        # 8 is the worker's --concurrency. With slots per host, each host needs a pod.
        query: >-
          select coalesce(max(greatest(ceil(wanted / 8.0), hosts)), 0)::integer
          from coordinator.worker_demand where resource = 'gpu'
