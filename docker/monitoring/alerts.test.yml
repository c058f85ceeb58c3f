rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: only a fail fires, and once for a fleet
    interval: 1m
    input_series:
      - {series: 'driftgate_verdict{job="driftgate", instance="bad", verdict="fail"}', values: 0 0 1}
      - {series: 'driftgate_verdict{job="driftgate", instance="also bad", pod="b", verdict="fail"}', values: 0 0 1}
      - {series: 'driftgate_verdict{job="driftgate", instance="good", verdict="undecided"}', values: 1 1 1}
      - {series: 'driftgate_verdict{job="driftgate", instance="good", verdict="fail"}', values: 0 0 0}
    alert_rule_test:
      - {eval_time: 1m, alertname: DriftgateVerdictFail, exp_alerts: []}
      - eval_time: 2m
        alertname: DriftgateVerdictFail
        exp_alerts:
          - exp_labels: {severity: critical, job: driftgate, verdict: fail}
            exp_annotations:
              summary: The candidate has failed, at 2 of the proxies. /verdict says why.

  - name: a reset clears the breaker's alert
    interval: 1m
    input_series:
      - {series: 'driftgate_breaker_tripped{job="driftgate", instance="bad"}', values: 0 1 0}
    alert_rule_test:
      - {eval_time: 0m, alertname: DriftgateBreakerTripped, exp_alerts: []}
      - eval_time: 1m
        alertname: DriftgateBreakerTripped
        exp_alerts:
          - exp_labels: {severity: critical, job: driftgate}
            exp_annotations:
              summary: Generation requests are kept from the candidate, at 1 of the proxies.
      - {eval_time: 2m, alertname: DriftgateBreakerTripped, exp_alerts: []}

  - name: a proxy that was never scraped fires, and another program does not
    interval: 1m
    input_series:
      - {series: 'up{job="driftgate", instance="bad"}', values: 0x5}
      - {series: 'up{job="node", instance="other"}', values: 0x5}
      - {series: 'up{job="driftgate", instance="good"}', values: 1x5}
    alert_rule_test:
      - {eval_time: 1m, alertname: DriftgateDown, exp_alerts: []}
      - eval_time: 3m
        alertname: DriftgateDown
        exp_alerts:
          - exp_labels: {severity: critical, job: driftgate}
            exp_annotations:
              summary: 1 of the proxies cannot be scraped.

  - name: a proxy under another job's name is known by its metrics
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="bad"}', values: 1 0x9}
      - {series: 'driftgate_sample_rate{job="pods", instance="bad"}', values: 0.05 stale}
    alert_rule_test:
      - {eval_time: 2m, alertname: DriftgateDown, exp_alerts: []}
      - eval_time: 8m
        alertname: DriftgateDown
        exp_alerts:
          - exp_labels: {severity: critical, job: pods}
            exp_annotations:
              summary: 1 of the proxies cannot be scraped.

  - name: a rolling restart is too short to fire
    interval: 1m
    input_series:
      - {series: 'driftgate_server_up{job="driftgate", instance="bad", role="reference"}', values: 0x9}
      - {series: 'driftgate_server_up{job="driftgate", instance="bad", role="candidate"}', values: 0 0 0 1x6}
      - {series: 'driftgate_server_up{job="driftgate", instance="next", role="candidate"}', values: 1 1 1 0 0 0 0 1 1}
    alert_rule_test:
      - {eval_time: 4m, alertname: DriftgateServerDown, exp_alerts: []}
      - eval_time: 6m
        alertname: DriftgateServerDown
        exp_alerts:
          - exp_labels: {severity: warning, job: driftgate, role: reference}
            exp_annotations:
              summary: The reference does not answer 1 of the proxies.

  - name: thin traffic and working audits do not fire
    interval: 1m
    input_series:
      - {series: 'driftgate_requests_total{job="driftgate", instance="bad", api="chat", status="2xx"}', values: 0+100x40}
      - {series: 'driftgate_sample_rate{job="driftgate", instance="bad"}', values: 0.05x40}
      - {series: 'driftgate_audits_total{job="driftgate", instance="bad", outcome="clean"}', values: 0x40}
      - {series: 'driftgate_requests_total{job="driftgate", instance="thin", api="chat", status="2xx"}', values: 0+5x40}
      - {series: 'driftgate_sample_rate{job="driftgate", instance="thin"}', values: 0.05x40}
      - {series: 'driftgate_audits_total{job="driftgate", instance="thin", outcome="clean"}', values: 0x40}
      - {series: 'driftgate_requests_total{job="driftgate", instance="good", api="chat", status="2xx"}', values: 0+100x40}
      - {series: 'driftgate_sample_rate{job="driftgate", instance="good"}', values: 0.05x40}
      - {series: 'driftgate_audits_total{job="driftgate", instance="good", outcome="clean"}', values: 0+5x40}
      - {series: 'driftgate_audits_total{job="driftgate", instance="bad", outcome="error"}', values: 0+5x40}
      - {series: 'driftgate_requests_total{job="driftgate", instance="thin", api="other", status="2xx"}', values: 0+900x40}
    alert_rule_test:
      - {eval_time: 5m, alertname: DriftgateNotAuditing, exp_alerts: []}
      - eval_time: 35m
        alertname: DriftgateNotAuditing
        exp_alerts:
          - exp_labels: {severity: warning, job: driftgate}
            exp_annotations:
              summary: Traffic passes 1 of the proxies, but they judged no reply in 30 minutes.

  - name: an idle proxy has no coverage, and does not fire
    interval: 1m
    input_series:
      - {series: 'driftgate_coverage_ratio{job="driftgate", instance="bad"}', values: 0.5x20}
      - {series: 'driftgate_audits_total{job="driftgate", instance="bad", outcome="skipped"}', values: 0+5x20}
      - {series: 'driftgate_coverage_ratio{job="driftgate", instance="idle"}', values: 0x20}
      - {series: 'driftgate_audits_total{job="driftgate", instance="idle", outcome="skipped"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: DriftgateLowCoverage, exp_alerts: []}
      - eval_time: 20m
        alertname: DriftgateLowCoverage
        exp_alerts:
          - exp_labels: {severity: warning, job: driftgate}
            exp_annotations:
              summary: Only 50% of the sample is checked.

  - name: one burst does not fire
    interval: 1m
    input_series:
      - {series: 'driftgate_unaudited_total{job="driftgate", instance="bad", reason="queue_full"}', values: 0+3x20}
      - {series: 'driftgate_unaudited_total{job="driftgate", instance="good", reason="queue_full"}', values: 0 50x19}
    alert_rule_test:
      - {eval_time: 10m, alertname: DriftgateShedding, exp_alerts: []}
      - eval_time: 20m
        alertname: DriftgateShedding
        exp_alerts:
          - exp_labels: {severity: warning, job: driftgate, reason: queue_full}
            exp_annotations:
              summary: The reference cannot keep up with the audits of 1 of the proxies.

  - name: a reference that recovers clears its alert
    interval: 1m
    input_series:
      - {series: 'driftgate_scoring_trusted{job="driftgate", instance="bad"}', values: 0x12 1}
    alert_rule_test:
      - {eval_time: 9m, alertname: DriftgateScoringDistrusted, exp_alerts: []}
      - eval_time: 11m
        alertname: DriftgateScoringDistrusted
        exp_alerts:
          - exp_labels: {severity: warning, job: driftgate}
            exp_annotations:
              summary: The reference contradicts itself.
      - {eval_time: 13m, alertname: DriftgateScoringDistrusted, exp_alerts: []}

  - name: a cache that stays doubted raises an alert
    interval: 1m
    input_series:
      - {series: 'driftgate_cache_trusted{job="driftgate", instance="bad"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 29m, alertname: DriftgateCacheDistrusted, exp_alerts: []}
      - eval_time: 31m
        alertname: DriftgateCacheDistrusted
        exp_alerts:
          - exp_labels: {severity: warning, job: driftgate}
            exp_annotations:
              summary: The reference's prefix cache gives wrong answers.

  - name: a ledger that returns clears its alert
    interval: 1m
    input_series:
      - {series: 'driftgate_ledger_up{job="driftgate", instance="bad"}', values: 1 0 0 0 0 1}
    alert_rule_test:
      - {eval_time: 2m, alertname: DriftgateLedgerDown, exp_alerts: []}
      - eval_time: 4m
        alertname: DriftgateLedgerDown
        exp_alerts:
          - exp_labels: {severity: warning, job: driftgate}
            exp_annotations:
              summary: 1 of the proxies cannot use the ledger, and so pass nothing.
      - {eval_time: 5m, alertname: DriftgateLedgerDown, exp_alerts: []}

  - name: an old loss stops firing
    interval: 1m
    input_series:
      - {series: 'driftgate_ledger_lost_records_total{job="driftgate", instance="bad"}', values: 0 0 7x20}
    alert_rule_test:
      - {eval_time: 1m, alertname: DriftgateRecordsLost, exp_alerts: []}
      - eval_time: 3m
        alertname: DriftgateRecordsLost
        exp_alerts:
          - exp_labels: {severity: warning, job: driftgate}
            exp_annotations:
              summary: 1 of the proxies lost audits while the ledger was away.
      - {eval_time: 20m, alertname: DriftgateRecordsLost, exp_alerts: []}

  - name: an old failure stops firing
    interval: 1m
    input_series:
      - {series: 'driftgate_webhook_failures_total{job="driftgate", instance="bad"}', values: 0 0 1x20}
    alert_rule_test:
      - {eval_time: 1m, alertname: DriftgateWebhookFailing, exp_alerts: []}
      - eval_time: 3m
        alertname: DriftgateWebhookFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: driftgate}
            exp_annotations:
              summary: A change of verdict was not delivered.
      - {eval_time: 20m, alertname: DriftgateWebhookFailing, exp_alerts: []}
