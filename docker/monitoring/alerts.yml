# docs/reference/metrics.md says what to do about each. Test them with: promtool test rules alerts.test.yml
# Each fires once for all the proxies that differ only in their instance, pod and node.
groups:
  - name: driftgate
    rules:
      - alert: DriftgateVerdictFail
        expr: count without (instance, pod, node) (driftgate_verdict{verdict="fail"} == 1)
        labels: {severity: critical}
        annotations:
          summary: The candidate has failed, at {{ $value }} of the proxies. /verdict says why.

      - alert: DriftgateBreakerTripped
        expr: count without (instance, pod, node) (driftgate_breaker_tripped == 1)
        labels: {severity: critical}
        annotations:
          summary: Generation requests are kept from the candidate, at {{ $value }} of the proxies.

      # A target counts if its job is called driftgate, or if it has lately served driftgate's metrics.
      # This rule and the next time each proxy on its own, so that a rolling restart fires neither.
      - alert: DriftgateDown
        expr: |
          count without (instance, pod, node) (
            max_over_time(up[2m]) == 0 and up offset 2m == 0 and up == 0
            and on (job, instance) (up{job="driftgate"} or max_over_time(driftgate_sample_rate[1d]))
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} of the proxies cannot be scraped."

      - alert: DriftgateServerDown
        expr: |
          count without (instance, pod, node) (
            max_over_time(driftgate_server_up[5m]) == 0 and driftgate_server_up offset 5m == 0 and driftgate_server_up == 0
          )
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} does not answer {{ $value }} of the proxies.

      # Where 20 audits are expected, chance leaves none about twice in a billion times.
      - alert: DriftgateNotAuditing
        expr: |
          count without (instance, pod, node) (
            sum without (api, status) (increase(driftgate_requests_total{api!="other", status="2xx"}[30m]))
              * min_over_time(driftgate_sample_rate[30m]) >= 20
            unless sum without (outcome) (increase(driftgate_audits_total{outcome=~"clean|violation"}[30m])) > 0
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Traffic passes {{ $value }} of the proxies, but they judged no reply in 30 minutes.

      - alert: DriftgateLowCoverage
        expr: |
          min without (instance, pod, node) (
            driftgate_coverage_ratio < 0.9 and sum without (outcome) (increase(driftgate_audits_total[30m])) > 0
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of the sample is checked.

      - alert: DriftgateShedding
        expr: count without (instance, pod, node) (rate(driftgate_unaudited_total{reason=~"queue_full|throttled"}[5m]) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The reference cannot keep up with the audits of {{ $value }} of the proxies.

      - alert: DriftgateScoringDistrusted
        expr: count without (instance, pod, node) (driftgate_scoring_trusted == 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The reference contradicts itself.

      - alert: DriftgateCacheDistrusted
        expr: count without (instance, pod, node) (driftgate_cache_trusted == 0)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The reference's prefix cache gives wrong answers.

      - alert: DriftgateLedgerDown
        expr: count without (instance, pod, node) (driftgate_ledger_up == 0)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the proxies cannot use the ledger, and so pass nothing."

      - alert: DriftgateRecordsLost
        expr: count without (instance, pod, node) (increase(driftgate_ledger_lost_records_total[15m]) > 0)
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the proxies lost audits while the ledger was away."

      - alert: DriftgateWebhookFailing
        expr: count without (instance, pod, node) (increase(driftgate_webhook_failures_total[15m]) > 0)
        labels: {severity: warning}
        annotations:
          summary: A change of verdict was not delivered.
