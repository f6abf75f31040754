# For `promtool test rules`. In each case `bad` must fire, once, and `fine` must not.
rule_files: [../../ops/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="coordinator",instance="a"}', values: 1x70}
      - {series: 'up{job="coordinator",instance="b"}', values: 0x70}
      - {series: 'coordinator_unserved{resource="bad",instance="a"}', values: 3x70}
      - {series: 'coordinator_unserved{resource="bad",instance="b"}', values: 3x70}
      - {series: 'coordinator_unserved{resource="fine"}', values: 0x64 3x5}
      - {series: 'coordinator_overdue_leases{resource="bad"}', values: 1x70}
      - {series: 'coordinator_overdue_leases{resource="fine"}', values: 0x70}
      - {series: 'coordinator_oldest_wait_seconds{resource="bad"}', values: 0+60x70}
      - {series: 'coordinator_oldest_wait_seconds{resource="paused"}', values: 0+60x70}
      - {series: 'coordinator_paused{resource="bad"}', values: 0x70}
      - {series: 'coordinator_paused{resource="paused"}', values: 1x70}
      - {series: 'coordinator_queued{resource="bad"}', values: 90x70}
      - {series: 'coordinator_queued{resource="paused"}', values: 10x70}
      - {series: 'coordinator_queue_limit{resource="bad"}', values: 100x70}
      - {series: 'coordinator_queue_limit{resource="paused"}', values: 100x70}
      - {series: 'coordinator_attempts_total{resource="bad",state="failed"}', values: 0+20x70}
      - {series: 'coordinator_attempts_total{resource="bad",state="completed"}', values: 0+80x70}
      - {series: 'coordinator_attempts_total{resource="fine",state="failed"}', values: 0+5x70}
      - {series: 'coordinator_attempts_total{resource="fine",state="completed"}', values: 0+95x70}
      - {series: 'coordinator_budget_used{budget="bad",kind="usd"}', values: 95x70}
      - {series: 'coordinator_budget_limit{budget="bad",kind="usd"}', values: 100x70}
      - {series: 'coordinator_budget_used{budget="fine",kind="usd"}', values: 50x70}
      - {series: 'coordinator_budget_limit{budget="fine",kind="usd"}', values: 100x70}
      - {series: 'coordinator_runner_waits{cause="starting"}', values: 4x70}
      - {series: 'coordinator_runner_waits{cause="no_provisioner"}', values: 1x70}
      - {series: 'coordinator_runner_waits{cause="no_template"}', values: 1x70}
      - {series: 'coordinator_runner_waits_stuck{cause="maximum"}', values: 1x70}
      - {series: 'coordinator_templates_failing', values: 1x70}
      - {series: 'coordinator_machines_silent', values: 1x70}
      - {series: 'coordinator_demand{state="running"}', values: 0x70}
      - {series: 'coordinator_model_host_up{host="bad"}', values: 0x70}
      - {series: 'coordinator_model_host_up{host="fine"}', values: 1x70}
      - {series: 'coordinator_listening{instance="bad"}', values: 0x70}
      - {series: 'coordinator_listening{instance="fine"}', values: 1x70}
    promql_expr_test:
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - {value: 1, labels: '{alertname="CoordinatorNoWorker",resource="bad"}'}
          - {value: 1, labels: '{alertname="CoordinatorLeasesOverdue",resource="bad"}'}
          - {value: 1, labels: '{alertname="CoordinatorLongWait",resource="bad"}'}
          - {value: 1, labels: '{alertname="CoordinatorQueueNearlyFull",resource="bad"}'}
          - {value: 1, labels: '{alertname="CoordinatorFailures",resource="bad"}'}
          - {value: 1, labels: '{alertname="CoordinatorLeftPaused",resource="paused"}'}
          - {value: 1, labels: '{alertname="CoordinatorBudgetNearlySpent",budget="bad",kind="usd"}'}
          - {value: 1, labels: '{alertname="CoordinatorDemandUnmet"}'}
          - {value: 1, labels: '{alertname="CoordinatorNoProvisioner",cause="no_provisioner"}'}
          - {value: 1, labels: '{alertname="CoordinatorNoRunnerFits",cause="no_template"}'}
          - {value: 1, labels: '{alertname="CoordinatorFleetFull",cause="maximum"}'}
          - {value: 1, labels: '{alertname="CoordinatorStartsFailing"}'}
          - {value: 1, labels: '{alertname="CoordinatorMachinesSilent"}'}
          - {value: 1, labels: '{alertname="CoordinatorModelHostDown",host="bad"}'}
          - {value: 1, labels: '{alertname="CoordinatorNotListening",instance="bad"}'}
  - interval: 1m
    input_series:
      - {series: 'up{job="coordinator",instance="a"}', values: 0x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {value: 1, labels: '{alertname="CoordinatorDown"}'}
  # A healthy fleet: slow boots, a template that is often at its maximum, a restart and one failed start.
  - interval: 1m
    input_series:
      - {series: 'up{job="coordinator",instance="a"}', values: 1x70}
      - {series: 'coordinator_demand{state="admissible"}', values: 10x70}
      - {series: 'coordinator_demand{state="running"}', values: 0x70}
      - {series: 'coordinator_runner_waits{cause="booting"}', values: 2x70}
      - {series: 'coordinator_runner_waits{cause="maximum"}', values: 8x70}
      - {series: 'coordinator_runner_waits_stuck{cause="maximum"}', values: 0x70}
      - {series: 'coordinator_runner_waits{cause="no_provisioner"}', values: 0x67 10x2}
      - {series: 'coordinator_templates_failing', values: 0x64 1x5}
      - {series: 'coordinator_machines_silent', values: 0x66 1x3}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 70m
        exp_samples: []
