#!/bin/sh
# One night's run, in the folder that holds conf/, logs/ and runs/. Takes the date, by default today's,
# and then any more flags for `coldstart run`.
# Exits as `coldstart run` does: 3 if a gate failed, 4 if the log is stale.
day=${1:-$(date -u +%F)}
[ $# -gt 0 ] && shift

# A scheduler stops a job by signalling this shell alone. So each command runs as a child, which is
# told to stop and is given the time to clean up.
stoppable() {
    "$@" &
    child=$!
    trap 'kill -TERM "$child"; wait "$child"; exit 1' TERM INT
    wait "$child"
}

stoppable coldstart run --config conf/nightly.yaml --as-of "$day" --out "runs/$day" "$@"
status=$?
stoppable coldstart history runs --prune-before 90d >/dev/null
exit $status
