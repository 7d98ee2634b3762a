# The nightly run on Kubernetes. Build an image with Java 17 and kt-coldstart, and put conf/, examples/,
# logs/ and runs/ on the volume.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: coldstart-nightly
spec:
  schedule: "30 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      podFailurePolicy:
        rules:
          - action: FailJob          # Bad input, a failed gate and a stale log would only happen again.
            onExitCodes: {operator: In, values: [2, 3, 4]}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: coldstart
              image: your-registry/coldstart:0.2.0
              command: [examples/nightly.sh]
              workingDir: /srv/coldstart
              resources:
                requests: {cpu: "2", memory: 6Gi}
              volumeMounts:
                - {name: work, mountPath: /srv/coldstart}
          volumes:
            - name: work
              persistentVolumeClaim: {claimName: coldstart}
