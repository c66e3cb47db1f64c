# One build on 32 pods: kubectl apply -f examples/fleet/kubernetes.yaml
# The image holds shardstream and /app/prepare.py, and the pods' service account can write to the bucket.
apiVersion: batch/v1
kind: Job
metadata:
  name: shardstream-build
spec:
  completionMode: Indexed # gives each pod JOB_COMPLETION_INDEX
  completions: 32 # must equal --task-count
  parallelism: 32
  backoffLimit: 64
  podFailurePolicy:
    rules:
      - action: Ignore # a pre-empted pod does not count against backoffLimit
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: FailJob # bad usage fails the same way on every retry
        onExitCodes:
          containerName: build
          operator: In
          values: [2]
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: build
          image: REGISTRY/IMAGE:TAG
          command: [shardstream, build]
          args:
            - gs://BUCKET/raw
            - gs://BUCKET/train
            - --transform=/app/prepare.py:record
            - --task-count=32
            - --workers=4
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { memory: 8Gi }
