# Prometheus's rules for the jobs `ascua` (replicas and pools) and `ascua-router`. See ../monitoring.md.
# The thresholds are starting points: set those of time from what your users need.
groups:
  - name: ascua
    rules:
      - alert: AscuaDown
        expr: up{job=~"ascua|ascua-router"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer. The end of its log says why."}
      - alert: AscuaNoReplica
        expr: ascua:router_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The router {{ $labels.instance }} refuses every request."}
      - alert: AscuaNotReady
        expr: ascua:ready == 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has not finished loading."}
      - alert: AscuaStalled
        expr: |
          sum by (instance) (vllm:num_requests_running) > 0
          and sum by (instance) (rate(ascua:step_seconds_count[1m])) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has requests, but finishes no step."}
      - alert: AscuaServerErrors
        expr: |
          sum by (instance) (rate(ascua:http_errors_total{status=~"5.."}[5m]))
          / sum by (instance) (rate(http_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} fails over 2% of requests. Its warnings have their reasons."}
      - alert: AscuaOverloaded
        expr: |
          sum by (instance) (rate(ascua:http_errors_total{status="429"}[5m]))
          / sum by (instance) (rate(http_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has no room for over 5% of requests. Add a replica."}
      - alert: AscuaSlowFirstTokens
        expr: |
          histogram_quantile(0.95, sum by (instance, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "On {{ $labels.instance }}, one request in 20 waits over 10 s for its first token."}
      - alert: AscuaPreempting
        expr: |
          sum by (instance) (rate(vllm:num_preemptions_total[5m]))
          / sum by (instance) (rate(vllm:request_success_total[5m]) > 0) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps running out of pages. Try --kv-dtype fp8, or add a replica."}
      - alert: AscuaRanksUneven
        expr: |
          max by (instance) (ascua:rank_kv_cache_usage_perc) - min by (instance) (ascua:rank_kv_cache_usage_perc) > 0.6
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "One dp rank of {{ $labels.instance }} is far fuller than another."}
      - alert: AscuaPageCheckFailed
        expr: increase(ascua:page_tag_mismatches_total[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} aborted a request whose KV page was wrong. Restart it."}
      - alert: AscuaCompiling
        expr: increase(ascua:compilations_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} compiled a program after warm-up, which pauses every stream."}
      - alert: AscuaTierFaults
        expr: sum by (instance, tier) (increase(ascua:tier_faults_total{reason!="dropped"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.tier }} tier of {{ $labels.instance }} keeps losing pages."}
      - alert: AscuaPrefillFallbacks
        expr: sum by (instance) (increase(ascua:prefill_fallbacks_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The decode pool {{ $labels.instance }} prefills long prompts itself."}
      - alert: AscuaQueueDown
        expr: ascua:queue_up == 0 and max_over_time(ascua:queue_up[1d]) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has lost the queue's database."}
