# For Prometheus's rule_files. The thresholds are starting points.
groups:
  - name: epd-proxy
    rules:
      - alert: EpdPoolDown
        # A fleet that workers join has an encode pool even if it is meant to stay empty.
        expr: |
          (max by (fleet, stage) (epd_pool_workers_serving{stage!="encode"}) == 0
            or max by (fleet, stage) (epd_worker_up) == 0)
          unless on (fleet) epd_fleet_weight == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No {{ $labels.stage }} worker of fleet {{ $labels.fleet }} is in service
      - alert: EpdWorkerDown
        expr: |
          min by (fleet, stage, worker) (epd_worker_up) == 0
          unless on (fleet, stage, worker) epd_worker_state_seconds{state="stopped"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.stage }} worker {{ $labels.worker }} is ejected
      - alert: EpdRequestsFailing
        expr: sum(rate(epd_requests_total{status=~"5.."}[5m])) / sum(rate(epd_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests end in a server error"
      - alert: EpdSheddingLoad
        expr: |
          (sum(rate(epd_requests_total{status="429"}[5m])) - (sum(rate(epd_quota_refusals_total[5m])) or vector(0)))
            / sum(rate(epd_requests_total[5m])) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 429 for lack of room"
      - alert: EpdWorkerRetried
        expr: |
          sum by (fleet, stage, worker) (rate(epd_retries_total{cause="failed"}[10m]))
            / sum by (fleet, stage, worker) (rate(epd_call_seconds_count[10m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Retries hide many 500s from {{ $labels.worker }}
          description: It may not find its embeddings. Run epd-proxy check --live.
      - alert: EpdStateUnreachable
        expr: min by (instance) (epd_state_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach state.url, so it shares no quotas or drains"
      - alert: EpdReloadFailed
        expr: min by (instance) (epd_config_ok) == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs on its old configuration; /status says why"
      - alert: EpdPodsNotSeen
        expr: min by (instance) (epd_pods_ok) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot watch its pods, or use some of them; /status says why"
