# Prometheus rules. Route the first group by `user` or `namespace` to the jobs' owners, the second to the operator.
groups:
  # These need no `for`: a finding opens only when two looks in a row agree.
  - name: memtrace-jobs
    rules:
      - alert: MemtraceLeak
        expr: memtrace_leak_bytes_per_second > 0
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.job_id }} of {{ $labels.user }} leaks {{ $value | humanize }}B/s at {{ $labels.site }}"
      - alert: MemtraceOutOfMemorySoon
        expr: memtrace_time_to_limit_seconds < 6 * 3600
        labels:
          severity: critical
        annotations:
          summary: "Job {{ $labels.job_id }} of {{ $labels.user }} runs out of memory in {{ $value | humanizeDuration }}"
      - alert: MemtraceGpuFullSoon
        expr: memtrace_gpu_time_to_full_seconds < 6 * 3600
        labels:
          severity: critical
        annotations:
          summary: "Job {{ $labels.job_id }} of {{ $labels.user }} fills a GPU in {{ $value | humanizeDuration }}"
      - alert: MemtraceJobCrawling
        expr: memtrace_job_crawling == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Job {{ $labels.job_id }} of {{ $labels.user }} is at its limit and spends its time reclaiming memory"
      - alert: MemtraceOomKill
        expr: memtrace_job_last_oom_kill_timestamp_seconds
        labels:
          severity: critical
        annotations:
          summary: "Job {{ $labels.job_id }} of {{ $labels.user }} had an OOM kill. Cause: {{ $labels.cause }}"
      - alert: MemtraceGpuOom
        expr: increase(memtrace_job_gpu_ooms_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.job_id }} of {{ $labels.user }} has run out of GPU memory"

  - name: memtrace-monitor
    rules:
      - alert: MemtraceMissesJobs
        expr: memtrace_jobs{state!="watched"} > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Jobs on {{ $labels.instance }} are {{ $labels.state }}; its log says why"
      - alert: MemtraceCannotRecord
        expr: increase(memtrace_recording_failures_total[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Recordings on {{ $labels.instance }} fail; its log says why"
      - alert: MemtraceSettingsRejected
        expr: memtrace_config_last_reload_successful == 0
        labels:
          severity: warning
        annotations:
          summary: "The monitor on {{ $labels.instance }} keeps its old settings; its log names the line"
