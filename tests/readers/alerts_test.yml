# For `promtool test rules`. Job 1 and node "bad" have every trouble, and job 2 and node "good" have none.
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'memtrace_leak_bytes_per_second{job_id="1",user="ada",site="train.py:3"}', values: 2000+0x40 }
      - { series: 'memtrace_time_to_limit_seconds{job_id="1"}', values: 7200+0x40 }
      - { series: 'memtrace_time_to_limit_seconds{job_id="2"}', values: 90000+0x40 }
      - { series: 'memtrace_gpu_time_to_full_seconds{job_id="1"}', values: 7200+0x40 }
      - { series: 'memtrace_gpu_time_to_full_seconds{job_id="2"}', values: 90000+0x40 }
      - { series: 'memtrace_job_crawling{job_id="1"}', values: 1+0x40 }
      - { series: 'memtrace_job_crawling{job_id="2"}', values: 0+0x40 }
      - { series: 'memtrace_job_last_oom_kill_timestamp_seconds{job_id="1"}', values: 60+0x40 }
      - { series: 'memtrace_job_gpu_ooms_total{job_id="1"}', values: 0+0x30 1+0x10 }
      - { series: 'memtrace_job_gpu_ooms_total{job_id="2"}', values: 0+0x40 }
      - { series: 'memtrace_jobs{instance="bad",state="skipped"}', values: 1+0x40 }
      - { series: 'memtrace_jobs{instance="good",state="watched"}', values: 9+0x40 }
      - { series: 'memtrace_recording_failures_total{instance="bad"}', values: 0+2x40 }
      - { series: 'memtrace_recording_failures_total{instance="good"}', values: 3+0x40 }
      - { series: 'memtrace_config_last_reload_successful{instance="bad"}', values: 0+0x40 }
      - { series: 'memtrace_config_last_reload_successful{instance="good"}', values: 1+0x40 }
    promql_expr_test:
      - expr: count by (job_id, instance) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - { labels: '{job_id="1"}', value: 6 }
          - { labels: '{instance="bad"}', value: 3 }
    alert_rule_test:
      - alertname: MemtraceLeak
        eval_time: 1m
        exp_alerts:
          - exp_labels: { job_id: "1", user: ada, site: "train.py:3", severity: warning }
            exp_annotations: { summary: "Job 1 of ada leaks 2kB/s at train.py:3" }
