# promtool test rules manifests/tests/apiserver-alerts.yaml
rule_files: [../alerts/apiserver.yaml]
evaluation_interval: 1m

tests:
  - name: failing open fires for a first failure, and not for an old one that is scraped anew
    interval: 1m
    input_series:
      - {series: 'up{job="apiserver",instance="a"}', values: 1x60}
      - series: apiserver_admission_webhook_fail_open_count{job="apiserver",instance="a",name="policy"}
        values: _x20 1x40
      - {series: 'up{job="apiserver",instance="b"}', values: _x40 1x20}
      - series: apiserver_admission_webhook_fail_open_count{job="apiserver",instance="b",name="policy"}
        values: _x40 7x20
    alert_rule_test:
      - {alertname: AdmissionWebhookFailingOpen, eval_time: 19m}
      - alertname: AdmissionWebhookFailingOpen
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, name: policy}
            exp_annotations:
              summary: Requests are admitted without the verdict of policy
              description: Run webhook-tap check policy --probe. The audit log names the objects.
      - {alertname: AdmissionWebhookFailingOpen, eval_time: 45m}

  - name: failing closed fires for failures that last, and not for denials
    interval: 1m
    input_series:
      - series: apiserver_admission_webhook_rejection_count{name="down",error_type="calling_webhook_error"}
        values: 0+3x20
      - series: apiserver_admission_webhook_rejection_count{name="strict",error_type="no_error"}
        values: 0+3x20
    alert_rule_test:
      - {alertname: AdmissionWebhookFailingClosed, eval_time: 3m}
      - alertname: AdmissionWebhookFailingClosed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, name: down}
            exp_annotations:
              summary: Requests are refused because calls to down fail
              description: Run webhook-tap check down --probe.

  - name: slow fires for the slow webhook alone
    interval: 1m
    input_series:
      - {series: 'apiserver_admission_webhook_admission_duration_seconds_sum{name="slow"}', values: 0+20x20}
      - {series: 'apiserver_admission_webhook_admission_duration_seconds_count{name="slow"}', values: 0+10x20}
      - {series: 'apiserver_admission_webhook_admission_duration_seconds_sum{name="busy"}', values: 0+20x20}
      - {series: 'apiserver_admission_webhook_admission_duration_seconds_count{name="busy"}', values: 0+900x20}
    alert_rule_test:
      - alertname: AdmissionWebhookSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, name: slow}
            exp_annotations:
              summary: Calls to slow take over a second on average
              description: Run webhook-tap top, and then webhook-tap check slow --probe.
