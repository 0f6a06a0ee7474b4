# docs/operations.md says what to do about each alert.
groups:
  - name: simref
    rules:
      - record: simref:drift:mean10m
        expr: rate(simref_drift_total[10m]) / (rate(simref_drift_samples_total[10m]) > 0)

      - alert: SimrefDown
        expr: up{job="simref"} == 0 or absent(up{job="simref"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The daemon does not respond, so frames are not being inspected."}

      - alert: SimrefRestarting
        expr: changes(process_start_time_seconds{job="simref"}[30m]) >= 3
        labels: {severity: critical}
        annotations: {summary: "The daemon has restarted three times in 30 minutes."}

      - alert: SimrefStalled
        expr: simref_stalled_seconds > 60
        labels: {severity: critical}
        annotations: {summary: "Frames are waiting, and no verdict has been published for a minute."}

      - alert: SimrefJournalFailing
        expr: increase(simref_unjournaled_results_total[5m]) > 0 or simref_retry_results > 0
        labels: {severity: critical}
        annotations: {summary: "Verdicts are published but not stored."}

      - alert: SimrefJournalDamaged
        expr: simref_journal_damaged_files > 0
        labels: {severity: warning}
        annotations: {summary: "A journal file is damaged, and results go to a new one."}

      # A crash's missed frames are counted before the first scrape, where increase() alone would not see them.
      - alert: SimrefFramesMissed
        expr: >-
          increase(simref_frames_total{verdict="missed"}[10m]) > 0
          or (simref_frames_total{verdict="missed"} > 0
              and on (job, instance) time() - process_start_time_seconds < 600)
        labels: {severity: warning}
        annotations: {summary: "Frames were sent and never inspected."}

      - alert: SimrefErrors
        expr: increase(simref_frames_total{verdict="error"}[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Messages are malformed, name an unknown recipe, or fail in inspection."}

      - alert: SimrefUninspectable
        expr: >-
          sum without (verdict) (rate(simref_frames_total{verdict="uninspectable"}[10m]))
          / sum without (verdict) (rate(simref_frames_total{verdict=~"clean|defective|uninspectable"}[10m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of frames are blank, saturated, out of focus or at another magnification."}

      - alert: SimrefDefectRateHigh
        expr: >-
          sum without (verdict) (rate(simref_frames_total{verdict="defective"}[10m]))
          / sum without (verdict) (rate(simref_frames_total{verdict=~"clean|defective"}[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Over 20% of frames are defective."}

      - alert: SimrefQueueFull
        expr: simref_queue_bytes / simref_queue_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Frames arrive faster than they are inspected."}

      - alert: SimrefReloadFailed
        expr: simref_last_reload_successful == 0
        labels: {severity: warning}
        annotations: {summary: "The last reload failed, so an old recipe is serving or a candidate is not running."}

      - alert: SimrefKlarfFailing
        expr: simref_klarf_failing == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "KLARFs cannot be written."}

      - alert: SimrefKlarfIncomplete
        expr: increase(simref_klarf_wafers_total{outcome!="complete"}[30m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A wafer has ended, and is {{ $labels.outcome }}."}

      - alert: SimrefPixelsDropped
        expr: increase(simref_pixel_frames_total{outcome="dropped"}[10m]) > 0
        labels: {severity: info}
        annotations: {summary: "Frames were selected for storage, and not stored."}

      - alert: SimrefDrift
        expr: abs(simref:drift:mean10m / (avg_over_time(simref:drift:mean10m[1d] offset 1h) > 0) - 1) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.measure }} of {{ $labels.recipe }} is over 20% from the last day's."}

      - alert: SimrefNoFrames
        expr: simref_last_frame_age_seconds > 3600
        labels: {severity: info}
        annotations: {summary: "No frame has arrived for an hour."}
