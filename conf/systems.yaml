# Six public logs as six systems in one run. Paths are relative to where the command is run.
#
#   coldstart run --config conf/systems.yaml --out runs/systems
#
# A setting at the top applies to every system, unless the system has its own.

models: [bkt, pfa, dkvmn]

systems:
  assistments2009:
    logs: ../shared/data/assistments2009/skill_builder_collapsed.csv
  assistments2015:
    logs: ../shared/data/logs/assistments2015.csv.gz
  assistments2017:
    logs: ../shared/data/logs/assistments2017.csv.gz
    retries: first        # This log has every attempt. It would be noticed, but saying so is surer.
  statics2011:
    logs: ../shared/data/logs/statics2011.csv.gz
  dbe_kt22:
    logs: ../shared/data/logs/dbe_kt22.csv.gz
  algebra2005:
    logs: ../shared/data/logs/algebra2005.csv.gz
