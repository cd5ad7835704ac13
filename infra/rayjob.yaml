# One run on a cluster of its own, for KubeRay 1.7. Set the four lines marked CHANGE, then:
#   kubectl apply --filename infra/rayjob.yaml
#   kubectl delete --filename infra/rayjob.yaml
# Bind the service account to a cloud role that has that one bucket.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: pnpscale
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: pnpscale
spec:
  # CHANGE. A relative path lies in PNPSCALE_STORAGE. The same run.dir resumes.
  entrypoint: python -m pnpscale.train run.dir=runs/first device=cuda workers=8 cluster.min_workers=2
  runtimeEnvYAML: |
    env_vars:
      PNPSCALE_STORAGE: s3://BUCKET # CHANGE
  # KubeRay cannot tell a mistake from a lost head, and would give each a new cluster. The driver itself
  # replaces lost workers. After a lost head, delete this job and apply it again.
  backoffLimit: 0
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0" # keeps training off it
      template:
        metadata:
          labels: &labels { app.kubernetes.io/name: pnpscale }
          annotations: # node autoscalers leave the head where it is
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          serviceAccountName: pnpscale
          containers:
            - name: ray
              image: &image REGISTRY/pnpscale:TAG # CHANGE
              envFrom: &secrets # such as WANDB_API_KEY
                - secretRef: { name: pnpscale, optional: true }
              resources:
                limits: { cpu: "2", memory: 8Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2 # CHANGE, with the pod's size below
        rayStartParams: {}
        template:
          metadata:
            labels: *labels
          spec:
            serviceAccountName: pnpscale
            tolerations: # allow GPU and spot nodes
              - { key: nvidia.com/gpu, operator: Exists }
              - { key: cloud.google.com/gke-spot, operator: Exists }
              - { key: kubernetes.azure.com/scalesetpriority, operator: Exists }
            containers:
              - name: ray
                image: *image
                envFrom: *secrets
                resources:
                  limits: { cpu: "32", memory: 128Gi, nvidia.com/gpu: "4" }
---
# torch's own ports take no token. Only the job server, which does, is open to other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pnpscale
spec:
  podSelector: &pods
    matchLabels: { app.kubernetes.io/name: pnpscale }
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: *pods }]
    - from: [{ namespaceSelector: {} }]
      ports: [{ port: 8265 }]
