# promtool test rules monitoring/simref.rules.test.yml
rule_files: [simref.rules.yml]
evaluation_interval: 1m

tests:
  - name: SimrefDown ignores one failed scrape and fires after 2 minutes
    interval: 1m
    input_series:
      - series: 'up{job="simref", instance="a"}'
        values: 1 0 1 1 0x5
    alert_rule_test:
      - {alertname: SimrefDown, eval_time: 2m, exp_alerts: []}
      - alertname: SimrefDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: simref, instance: a}
            exp_annotations: {summary: "The daemon does not respond, so frames are not being inspected."}

  - name: SimrefRestarting ignores two restarts and fires on the third
    interval: 1m
    input_series:
      - series: 'process_start_time_seconds{job="simref", instance="a"}'
        values: 0 60 120 120 240
    alert_rule_test:
      - {alertname: SimrefRestarting, eval_time: 3m, exp_alerts: []}
      - alertname: SimrefRestarting
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: simref, instance: a}
            exp_annotations: {summary: "The daemon has restarted three times in 30 minutes."}

  - name: SimrefStalled ignores a stall of 20 s and fires at 80 s
    interval: 1m
    input_series:
      - series: 'simref_stalled_seconds{job="simref", instance="a"}'
        values: 0 20 80
    alert_rule_test:
      - {alertname: SimrefStalled, eval_time: 1m, exp_alerts: []}
      - alertname: SimrefStalled
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: simref, instance: a}
            exp_annotations: {summary: "Frames are waiting, and no verdict has been published for a minute."}

  - name: SimrefJournalFailing fires on one unjournaled result
    interval: 1m
    input_series:
      - series: 'simref_unjournaled_results_total{job="simref", instance="a"}'
        values: 0 0 0 1
    alert_rule_test:
      - {alertname: SimrefJournalFailing, eval_time: 2m, exp_alerts: []}
      - alertname: SimrefJournalFailing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: simref, instance: a}
            exp_annotations: {summary: "Verdicts are published but not stored."}

  - name: SimrefJournalFailing keeps firing while an idle daemon has results to retry
    interval: 1m
    input_series:
      - series: 'simref_retry_results{job="simref", instance="a"}'
        values: 20x30 0
    alert_rule_test:
      - alertname: SimrefJournalFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: simref, instance: a}
            exp_annotations: {summary: "Verdicts are published but not stored."}
      - {alertname: SimrefJournalFailing, eval_time: 31m, exp_alerts: []}

  - name: SimrefJournalDamaged fires on one damaged file
    interval: 1m
    input_series:
      - series: 'simref_journal_damaged_files{job="simref", instance="a"}'
        values: 0 1
    alert_rule_test:
      - {alertname: SimrefJournalDamaged, eval_time: 0m, exp_alerts: []}
      - alertname: SimrefJournalDamaged
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, job: simref, instance: a}
            exp_annotations: {summary: "A journal file is damaged, and results go to a new one."}

  - name: SimrefFramesMissed ignores a constant counter and fires on an increase
    interval: 1m
    input_series:
      - series: 'simref_frames_total{job="simref", instance="a", verdict="missed"}'
        values: 4x20 5
      - series: 'process_start_time_seconds{job="simref", instance="a"}'
        values: 0x21
    alert_rule_test:
      - {alertname: SimrefFramesMissed, eval_time: 20m, exp_alerts: []}
      - alertname: SimrefFramesMissed
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: simref, instance: a, verdict: missed}
            exp_annotations: {summary: "Frames were sent and never inspected."}

  - name: SimrefFramesMissed fires after a restart that leaves the counter unchanged
    interval: 1m
    input_series:
      - series: 'simref_frames_total{job="simref", instance="a", verdict="missed"}'
        values: 4x21
      - series: 'process_start_time_seconds{job="simref", instance="a"}'
        values: 0x20 1250
    alert_rule_test:
      - {alertname: SimrefFramesMissed, eval_time: 20m, exp_alerts: []}
      - alertname: SimrefFramesMissed
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: simref, instance: a, verdict: missed}
            exp_annotations: {summary: "Frames were sent and never inspected."}

  - name: SimrefErrors fires on one error
    interval: 1m
    input_series:
      - series: 'simref_frames_total{job="simref", instance="a", verdict="error"}'
        values: 0 0 0 1
    alert_rule_test:
      - {alertname: SimrefErrors, eval_time: 2m, exp_alerts: []}
      - alertname: SimrefErrors
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: simref, instance: a, verdict: error}
            exp_annotations: {summary: "Messages are malformed, name an unknown recipe, or fail in inspection."}

  - name: SimrefUninspectable ignores 1% and fires at 20%
    interval: 1m
    input_series:
      - series: 'simref_frames_total{job="simref", instance="a", verdict="clean"}'
        values: 0+100x40
      - series: 'simref_frames_total{job="simref", instance="a", verdict="uninspectable"}'
        values: 0+1x20 45+25x19
    alert_rule_test:
      - {alertname: SimrefUninspectable, eval_time: 20m, exp_alerts: []}
      - alertname: SimrefUninspectable
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: simref, instance: a}
            exp_annotations: {summary: "Over 5% of frames are blank, saturated, out of focus or at another magnification."}

  - name: SimrefDefectRateHigh ignores 5% and fires at 50%
    interval: 1m
    input_series:
      - series: 'simref_frames_total{job="simref", instance="a", verdict="clean"}'
        values: 0+100x50
      - series: 'simref_frames_total{job="simref", instance="a", verdict="defective"}'
        values: 0+5x20 200+100x29
    alert_rule_test:
      - {alertname: SimrefDefectRateHigh, eval_time: 20m, exp_alerts: []}
      - alertname: SimrefDefectRateHigh
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: simref, instance: a}
            exp_annotations: {summary: "Over 20% of frames are defective."}

  - name: SimrefQueueFull ignores a burst and fires after 5 minutes
    interval: 1m
    input_series:
      - series: 'simref_queue_bytes{job="simref", instance="a"}'
        values: 100 100 0 100x6
      - series: 'simref_queue_limit_bytes{job="simref", instance="a"}'
        values: 100x9
    alert_rule_test:
      - {alertname: SimrefQueueFull, eval_time: 1m, exp_alerts: []}
      - alertname: SimrefQueueFull
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, job: simref, instance: a}
            exp_annotations: {summary: "Frames arrive faster than they are inspected."}

  - name: SimrefReloadFailed fires on a failed reload
    interval: 1m
    input_series:
      - series: 'simref_last_reload_successful{job="simref", instance="a"}'
        values: 1 0
    alert_rule_test:
      - {alertname: SimrefReloadFailed, eval_time: 0m, exp_alerts: []}
      - alertname: SimrefReloadFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, job: simref, instance: a}
            exp_annotations: {summary: "The last reload failed, so an old recipe is serving or a candidate is not running."}

  - name: SimrefKlarfFailing ignores a short outage and fires after 2 minutes
    interval: 1m
    input_series:
      - series: 'simref_klarf_failing{job="simref", instance="a"}'
        values: 1 0 1 1 1
    alert_rule_test:
      - {alertname: SimrefKlarfFailing, eval_time: 3m, exp_alerts: []}
      - alertname: SimrefKlarfFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: simref, instance: a}
            exp_annotations: {summary: "KLARFs cannot be written."}

  - name: SimrefKlarfIncomplete ignores complete wafers
    interval: 1m
    input_series:
      - series: 'simref_klarf_wafers_total{job="simref", instance="a", outcome="complete"}'
        values: 0 1 2
      - series: 'simref_klarf_wafers_total{job="simref", instance="a", outcome="incomplete"}'
        values: 0 0 1
    alert_rule_test:
      - {alertname: SimrefKlarfIncomplete, eval_time: 1m, exp_alerts: []}
      - alertname: SimrefKlarfIncomplete
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, job: simref, instance: a, outcome: incomplete}
            exp_annotations: {summary: "A wafer has ended, and is incomplete."}

  - name: SimrefPixelsDropped fires on one dropped frame
    interval: 1m
    input_series:
      - series: 'simref_pixel_frames_total{job="simref", instance="a", outcome="dropped"}'
        values: 0 0 1
    alert_rule_test:
      - {alertname: SimrefPixelsDropped, eval_time: 1m, exp_alerts: []}
      - alertname: SimrefPixelsDropped
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: info, job: simref, instance: a, outcome: dropped}
            exp_annotations: {summary: "Frames were selected for storage, and not stored."}

  - name: SimrefDrift ignores idle hours and a 10% change, and fires at 50%
    interval: 1m
    input_series:
      - series: 'simref_drift_total{job="simref", instance="a", recipe="m1", measure="noise"}'
        values: 0+10x60 600x59 611+11x59 1275+15x39
      - series: 'simref_drift_samples_total{job="simref", instance="a", recipe="m1", measure="noise"}'
        values: 0+100x60 6000x59 6100+100x99
    alert_rule_test:
      - {alertname: SimrefDrift, eval_time: 3h, exp_alerts: []}
      - alertname: SimrefDrift
        eval_time: 220m
        exp_alerts:
          - exp_labels: {severity: warning, job: simref, instance: a, recipe: m1, measure: noise}
            exp_annotations: {summary: "The noise of m1 is over 20% from the last day's."}

  - name: SimrefNoFrames ignores a 30 minute pause and fires after an hour
    interval: 1m
    input_series:
      - series: 'simref_last_frame_age_seconds{job="simref", instance="a"}'
        values: 0+60x61
    alert_rule_test:
      - {alertname: SimrefNoFrames, eval_time: 30m, exp_alerts: []}
      - alertname: SimrefNoFrames
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: info, job: simref, instance: a}
            exp_annotations: {summary: "No frame has arrived for an hour."}
