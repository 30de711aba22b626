# Push both images to your registry, name them below, and:
#   openssl genpkey -algorithm ed25519 | kubectl create secret generic repertory-key --from-file=key=/dev/stdin
#   kubectl apply -f docker/kubernetes.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: repertory-runs }
spec:
  accessModes: [ReadWriteOnce]
  resources: { requests: { storage: 20Gi } }
---
apiVersion: v1
kind: Service
metadata: { name: repertory-learner }
spec:
  selector: { app: repertory, role: learner }
  ports: [{ name: replay, port: 4000 }]
---
apiVersion: batch/v1
kind: Job
metadata: { name: repertory-learner }
spec:
  # The next pod's `serve` goes on from the last checkpoint. It waits until the one before has saved.
  backoffLimit: 5
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - { action: Ignore, onPodConditions: [{ type: DisruptionTarget, status: "True" }] }
      - { action: FailJob, onExitCodes: { containerName: learner, operator: In, values: [2] } }
  template:
    metadata: { labels: { app: repertory, role: learner } }
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
      containers:
        - name: learner
          image: repertory:cuda
          args: [serve, dqn, CartPole-v1, --port, "4000", --key, /etc/repertory/key, --actors, "0", --out, /runs/run]
          ports: [{ containerPort: 4000 }]
          resources:
            requests: { cpu: "2", memory: 8Gi }
            limits: { nvidia.com/gpu: 1 }
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: runs, mountPath: /runs }
            - { name: key, mountPath: /etc/repertory, readOnly: true }
      volumes:
        - { name: runs, persistentVolumeClaim: { claimName: repertory-runs } }
        - { name: key, secret: { secretName: repertory-key, defaultMode: 0440 } }
---
# A Deployment starts its pods again when the run ends. They then wait for another: delete it, or scale it to 0.
apiVersion: apps/v1
kind: Deployment
metadata: { name: repertory-actors }
spec:
  replicas: 4
  selector: { matchLabels: { app: repertory, role: actor } }
  template:
    metadata: { labels: { app: repertory, role: actor } }
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
      containers:
        - name: actor
          image: repertory:cpu
          args: [join, "repertory-learner:4000", --key, /etc/repertory/key, --actors, "1", --patience, none]
          resources: { requests: { cpu: "1", memory: 1Gi } }
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts: [{ name: key, mountPath: /etc/repertory, readOnly: true }]
      volumes: [{ name: key, secret: { secretName: repertory-key, defaultMode: 0440 } }]
---
# Only the actors need to reach the learner.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: repertory-learner }
spec:
  podSelector: { matchLabels: { app: repertory, role: learner } }
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: { matchLabels: { app: repertory, role: actor } } }]
      ports: [{ protocol: TCP, port: 4000 }]
