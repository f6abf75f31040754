# Every server reports the same figures of the installation, so rules take their `max`.
groups:
  - name: coordinator
    rules:
      - alert: CoordinatorDown
        expr: sum(up{job="coordinator"}) == 0 or absent(up{job="coordinator"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No coordinator server answers a scrape"
          description: "The servers or the database are down, or the token has ended. Try /healthz."

      - alert: CoordinatorNoWorker
        expr: max by (resource) (coordinator_unserved) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Jobs wait for {{ $labels.resource }} that no live worker runs"
          description: "`coordinator doctor` names the tasks."

      - alert: CoordinatorLeasesOverdue
        expr: max by (resource) (coordinator_overdue_leases) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Expired leases keep slots of {{ $labels.resource }}"
          description: "An open transaction fences a lease or locks the resource. `coordinator doctor` looks for it."

      - alert: CoordinatorLongWait
        expr: |
          max by (resource) (coordinator_oldest_wait_seconds) > 900
          unless max by (resource) (coordinator_paused) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A request has waited over 15 minutes for {{ $labels.resource }}"
          description: "`coordinator top` says why."

      - alert: CoordinatorQueueNearlyFull
        expr: max by (resource) (coordinator_queued / coordinator_queue_limit) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.resource }} is near its max_depth"
          description: "Requests beyond it are refused."

      - alert: CoordinatorFailures
        expr: |
          sum by (resource) (max by (resource, state) (
            increase(coordinator_attempts_total{state=~"failed|interrupted"}[15m])))
          > 5 + 0.1 * sum by (resource) (max by (resource, state) (
            increase(coordinator_attempts_total[15m])))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the attempts on {{ $labels.resource }} fail"
          description: "The view hourly_failures has the causes."

      - alert: CoordinatorLeftPaused
        expr: max by (resource) (coordinator_paused * coordinator_queued) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} has been paused for an hour while requests wait"
          description: "`coordinator resource resume` lets them run."

      - alert: CoordinatorBudgetNearlySpent
        expr: max by (budget, kind) (coordinator_budget_used / coordinator_budget_limit) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Budget {{ $labels.budget }} has under a tenth of its {{ $labels.kind }} left"
          description: "Requests beyond it fail or wait."

      - alert: CoordinatorDemandUnmet
        expr: |
          max(coordinator_runner_waits{cause=~"starting|claiming"}) > 0
          unless max(coordinator_demand{state="running"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Runners could be started for waiting jobs, and no runner has one"
          description: "See the provisioners' and runners' logs."

      - alert: CoordinatorNoProvisioner
        expr: max by (cause) (coordinator_runner_waits{cause=~"no_provisioner|not_served"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Jobs wait for runners, and no live provisioner serves their workspace"
          description: "`coordinator doctor` names the workspace, and says what became of its provisioner."

      - alert: CoordinatorNoRunnerFits
        expr: max by (cause) (coordinator_runner_waits{cause=~"no_template|wrong_host"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Jobs ask for labels or a host that no template or runner has"
          description: "`coordinator doctor` names them."

      - alert: CoordinatorStartsFailing
        expr: max(coordinator_templates_failing) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A template cannot start machines"
          description: "`coordinator doctor` has the provider's message."

      - alert: CoordinatorFleetFull
        expr: |
          max by (cause) (coordinator_runner_waits_stuck{
            cause=~"maximum|workspace_cap|runners_busy|host_full|suspended"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Jobs have waited over 15 minutes, and can get no runner: {{ $labels.cause }}"
          description: "`coordinator doctor` names the template, workspace or host."

      - alert: CoordinatorMachinesSilent
        expr: max(coordinator_machines_silent) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Silent machines hold jobs, or are not removed"
          description: "The view runners names them. See the provisioner's log."

      - alert: CoordinatorModelHostDown
        expr: max by (host) (coordinator_model_host_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The model agent of {{ $labels.host }} is down"
          description: "Its models take no calls. See the log of `coordinator host` there."

      - alert: CoordinatorNotListening
        expr: coordinator_listening == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} receives no notifications"
          description: "It polls instead, which is slower. Behind a pooler, set COORDINATOR_LISTEN_DSN."
