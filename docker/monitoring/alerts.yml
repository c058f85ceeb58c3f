# docs/reference/metrics.md says what to do about each. Test them with: promtool test rules alerts.test.yml
groups:
  - name: driftgate
    rules:
      - alert: DriftgateVerdictFail
        expr: driftgate_verdict{verdict="fail"} == 1
        labels: {severity: critical}
        annotations:
          summary: The candidate behind {{ $labels.instance }} has failed. /verdict says why.

      - alert: DriftgateBreakerTripped
        expr: driftgate_breaker_tripped == 1
        labels: {severity: critical}
        annotations:
          summary: The candidate behind {{ $labels.instance }} gets no generation requests.

      # A target counts if its job is called driftgate, or if it has lately served driftgate's metrics.
      - alert: DriftgateDown
        expr: up == 0 and on (job, instance) (up{job="driftgate"} or max_over_time(driftgate_sample_rate[1d]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The proxy at {{ $labels.instance }} cannot be scraped.

      - alert: DriftgateServerDown
        expr: driftgate_server_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} does not answer {{ $labels.instance }}.

      # Where 20 audits are expected, chance leaves none about twice in a billion times.
      - alert: DriftgateNotAuditing
        expr: |
          sum without (api, status) (increase(driftgate_requests_total{api!="other", status="2xx"}[30m]))
            * min_over_time(driftgate_sample_rate[30m]) >= 20
          unless sum without (outcome) (increase(driftgate_audits_total{outcome=~"clean|violation"}[30m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Traffic passes {{ $labels.instance }}, but no reply was judged in 30 minutes.

      - alert: DriftgateLowCoverage
        expr: |
          driftgate_coverage_ratio < 0.9
          and sum without (outcome) (increase(driftgate_audits_total[30m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of the sample is checked at {{ $labels.instance }}.

      - alert: DriftgateShedding
        expr: rate(driftgate_unaudited_total{reason=~"queue_full|throttled"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The reference cannot keep up with the audits of {{ $labels.instance }}.

      - alert: DriftgateScoringDistrusted
        expr: driftgate_scoring_trusted == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The reference of {{ $labels.instance }} contradicts itself.

      - alert: DriftgateCacheDistrusted
        expr: driftgate_cache_trusted == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The prefix cache of the reference of {{ $labels.instance }} gives wrong answers.

      - alert: DriftgateLedgerDown
        expr: driftgate_ledger_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The ledger of {{ $labels.instance }} cannot be used, so nothing can pass.

      - alert: DriftgateRecordsLost
        expr: increase(driftgate_ledger_lost_records_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Audits of {{ $labels.instance }} were lost while the ledger was away.

      - alert: DriftgateWebhookFailing
        expr: increase(driftgate_webhook_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A change of verdict at {{ $labels.instance }} was not delivered.
