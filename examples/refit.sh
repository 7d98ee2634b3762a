#!/bin/sh
# The monthly refit, in the folder that holds conf/, logs/ and runs/. Takes the date, by default today's, and then any
# more flags for the fit. The new models and their baseline get folders of their own, so earlier nights stay valid.
set -e
day=${1:-$(date -u +%F)}
[ $# -gt 0 ] && shift

# The last four weeks are kept from the fit, so that the baseline is scored on responses as new to it as a night's are.
coldstart run logs/ --as-of "$day" --until 28d --out "runs/models-$day" "$@"
coldstart run logs/ --as-of "$day" --since 28d --models-from "runs/models-$day" --out "runs/baseline-$day"

# conf/nightly.yaml names these two links. Each night records the folders that they led to.
for name in models baseline; do
    if [ -d "runs/$name" ] && [ ! -L "runs/$name" ]; then
        echo "runs/$name is a folder, which earlier nights use. Name the new $name in conf/nightly.yaml instead." >&2
        exit 2
    fi
done
ln -sfn "models-$day" runs/models
ln -sfn "baseline-$day" runs/baseline
