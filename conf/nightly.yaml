# Score the last week with frozen models, against a pinned baseline.
#
#   coldstart run --config conf/nightly.yaml --as-of 2024-06-01 --out runs/2024-06-01

logs: logs/
models_from: runs/models           # A run that fitted on earlier responses.
baseline: runs/baseline            # An earlier window, scored with the same models.
since: 7d
max_age: 2d                        # An older last response is status 4.
prometheus_file: runs/coldstart.prom

# With a baseline, the data are always checked against it. These are two of the default limits.
checks:
  min_volume: 0.25                 # Of the baseline's responses a day. For a holiday, --set checks.min_volume=0.
  max_dropped_rise: 0.1

gates:
  - max_drop: 0.02                 # In auc_within_fold over all responses, at 1-2 and at 3+.
  - max_drop: 0.05
    scope: skill                   # One gate for each skill.
    opportunities: [all]
  - metric: rmse
    ceiling: 0.55
