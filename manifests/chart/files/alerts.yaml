# A Prometheus rule file, and the spec of the chart's PrometheusRule.
groups:
  - name: webhook-tap
    rules:
      # A series is born at 1, where increase() sees nothing, so one that was absent ten minutes
      # ago counts in full. A failed scrape makes an old series absent too: that is told apart by
      # webhook_tap_empty_connections_total, which every successful scrape has.
      - alert: WebhookTapFailingOpen
        expr: |
          sum by (namespace, webhook, cause) (
            (
              last_over_time(webhook_tap_calls_total{effect="failed_open"}[10m])
              unless webhook_tap_calls_total{effect="failed_open"} offset 10m
              unless (
                last_over_time(webhook_tap_calls_total{effect="failed_open"}[1d] offset 10m)
                unless ignoring (webhook, outcome, cause, effect) webhook_tap_empty_connections_total offset 10m
              )
            )
            or increase(webhook_tap_calls_total{effect="failed_open"}[10m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: Requests are admitted without the verdict of {{ $labels.webhook }}
          description: >-
            Calls failed with {{ $labels.cause }} in the last 10 minutes, and failurePolicy is Ignore.
            The records whose effect is failed_open name the objects.

      # The same count, of failures whose effect is not known. Plain HTTP is never an apiserver's,
      # and a caller that leaves early has usually lost its own client.
      - alert: WebhookTapMayBeFailingOpen
        expr: |
          sum by (namespace, webhook, cause) (
            (
              last_over_time(webhook_tap_calls_total{outcome="failed", effect="unknown", cause!~"caller_spoke_http|caller_cancelled"}[10m])
              unless webhook_tap_calls_total{outcome="failed", effect="unknown", cause!~"caller_spoke_http|caller_cancelled"} offset 10m
              unless (
                last_over_time(webhook_tap_calls_total{outcome="failed", effect="unknown", cause!~"caller_spoke_http|caller_cancelled"}[1d] offset 10m)
                unless ignoring (webhook, outcome, cause, effect) webhook_tap_empty_connections_total offset 10m
              )
            )
            or increase(webhook_tap_calls_total{outcome="failed", effect="unknown", cause!~"caller_spoke_http|caller_cancelled"}[10m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: Requests may be admitted without the verdict of {{ or $labels.webhook "a webhook" }}
          description: >-
            Calls failed with {{ $labels.cause }} in the last 10 minutes, and their effect is unknown.
            If the caller is the apiserver and failurePolicy is Ignore, they were admitted unchecked.
            Run webhook-tap check, and give the proxy the policy with --webhook.

      - alert: WebhookTapNearDeadline
        expr: |
          1 - (
            sum by (namespace, webhook) (rate(webhook_tap_budget_used_ratio_bucket{le="0.8"}[5m]))
            / sum by (namespace, webhook) (rate(webhook_tap_budget_used_ratio_count[5m]))
          ) > 0.01
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Calls to {{ $labels.webhook }} are close to timing out
          description: >-
            {{ $value | humanizePercentage }} of calls use over 80% of their timeout.
            The timing in their records shows which phase is slow.

      - alert: WebhookTapCertificateExpiring
        expr: |
          min by (namespace, job, certificate) (webhook_tap_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.certificate }} certificate of {{ $labels.job }} needs renewing
          description: >-
            {{ if gt $value 0.0 }}It expires in {{ $value | humanizeDuration }}.{{ else }}It has expired.{{ end }}

      - alert: WebhookTapTelemetryDropped
        expr: |
          sum by (namespace, job, what) (increase(webhook_tap_dropped_total[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The proxy of {{ $labels.job }} keeps losing {{ $labels.what }}
          description: Calls are not affected. Check the collector, and whatever reads the proxy's log.
