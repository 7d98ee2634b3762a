#!/bin/sh
# One night's run, in the folder that holds conf/, logs/ and runs/. Takes the date, by default today's.
# Exits as `coldstart run` does: 3 if a gate failed, 4 if the log is stale.
day=${1:-$(date -u +%F)}
coldstart run --config conf/nightly.yaml --as-of "$day" --out "runs/$day"
status=$?
coldstart history runs --prune-before 90d >/dev/null
exit $status
