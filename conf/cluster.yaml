# Spark's own settings are flags of spark-submit. This file says where Ray is.
#
#   export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=...
#   spark-submit --master spark://spark-master:7077 --executor-cores 1 --conf spark.executor.memoryOverhead=1536m \
#       jobs/run.py --config conf/cluster.yaml

logs: s3://tutor-logs/responses/
out: s3://tutor-results/study      # Storage that the driver, Spark's executors and Ray's workers all reach.

ray:
  address: http://ray-head:8265    # The Jobs API.
  wait_for_nodes_seconds: 600      # For a cluster that autoscales. With 0, what no node has is refused at once.
  # gpus_per_fit: 1                # A card for each fold. Unset, up to four folds share one.
  # memory_gb_per_fit: 4

max_training_responses: 2000000    # For each fold, shared by all models. Every response is still predicted.
