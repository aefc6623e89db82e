# Set these two only at installation: they rename the controller's volume and Service.
nameOverride: ""
fullnameOverride: ""
# For every resource and pod.
commonLabels: {}
# For every pod. A component's own values take precedence.
podLabels: {}
podAnnotations: {}
# Such as [{name: registry}].
imagePullSecrets: []

image:
  # Build it from the Dockerfile, and push it where your nodes can pull it.
  repository: fleetcap
  # The chart's appVersion if it is empty.
  tag: ""
  # Such as sha256:0123…, which takes precedence over the tag.
  digest: ""
  pullPolicy: IfNotPresent

controller:
  # More than one needs Postgres and S3.
  replicas: 1
  # Where workers and clients reach the controller. Its Service if this is empty.
  publicUrl: ""
  # A Secret whose key `url` is a Postgres URL. Without it, the record is SQLite on the volume.
  databaseSecret: ""
  # A kubernetes.io/tls Secret, in place of the built-in authority.
  tlsSecret: ""
  # Any other key of controller.toml, such as store_url or retention.
  settings: {}
  # For secrets: FLEETCAP_<SETTING> and AWS_ variables.
  env: []
  envFrom: []
  storage:
    size: 20Gi
    # The cluster's default if it is empty.
    className: ""
  service:
    type: ClusterIP
    annotations: {}
    # For the types NodePort and LoadBalancer. With 0, Kubernetes allocates one.
    nodePort: 0
  serviceAccount:
    create: true
    name: ""
    annotations: {}
  # Each replaces the default, which is user and fsGroup 65532 under the restricted Pod Security Standard.
  podSecurityContext: {}
  securityContext: {}
  volumes: []
  volumeMounts: []
  priorityClassName: ""
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

worker:
  enabled: true
  # A Secret whose key `join.token` is a join token. Without it, the controller's own is used.
  joinSecret: ""
  # Any key of worker.toml, such as labels or apm. A host's name is its node's.
  settings: {}
  # Recipes, by name, as TOML text.
  recipes: {}
  env: []
  envFrom: []
  # On the node, so that the next pod can undo what an evicted one left.
  hostPath: /var/lib/fleetcap
  # Must exceed the longest stop timeout plus the time that switching APM on takes.
  terminationGracePeriodSeconds: 120
  maxUnavailable: 10%
  serviceAccount:
    create: true
    name: ""
    annotations: {}
  podSecurityContext: {}
  # Enough for .NET and the CPU sampler. docs/deployment.md lists what other recipes need.
  securityContext:
    runAsUser: 0
    capabilities:
      drop: [ALL]
      add: [SYS_PTRACE, DAC_OVERRIDE, SETUID, SETGID, KILL, PERFMON, SYSLOG, IPC_LOCK]
    appArmorProfile:
      type: Unconfined
  volumes: []
  volumeMounts: []
  priorityClassName: ""
  # No memory limit: one would also count the tools, and its kill would take every runner with it.
  resources:
    requests: {cpu: 100m, memory: 32Mi}
  podLabels: {}
  podAnnotations: {}
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  affinity: {}

redis:
  # A Secret whose key `url` is the URL of your own Redis. The chart then runs none.
  urlSecret: ""
  # A Secret whose key `ca.crt` is the private authority behind your own Redis.
  caSecret: ""
  # A Secret whose key `password` (letters and digits) is for the chart's Redis. Without it one is
  # made up, and `helm template` makes up another each time.
  passwordSecret: ""
  image: redis:7.2
  maxClients: 10000
  maxMemory: 400mb
  serviceAccount:
    create: true
    name: ""
    annotations: {}
  podSecurityContext: {}
  # Replaces the default, which is user 65532 under the restricted Pod Security Standard.
  securityContext: {}
  priorityClassName: ""
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Routes to the controller's HTTPS port. README.md explains the two TLS modes.
ingress:
  enabled: false
  className: ""
  # Forwards TLS connections to the controller without terminating them.
  passthrough: false
  # Merged over the chart's nginx.ingress.kubernetes.io annotations.
  annotations: {}
  # Such as [{host: fleetcap.example.com}].
  hosts: []
  # Such as [{secretName: fleetcap-tls, hosts: [fleetcap.example.com]}].
  tls: []

# Denies connections to the release's pods, except from each other and from the peers listed here.
networkPolicy:
  enabled: false
  # NetworkPolicy peers, for port 7400, ports 7401 and 7402, and port 6379.
  apiFrom: []
  metricsFrom: []
  redisFrom: []
  # If it has rules, controllers and workers can connect only to those, DNS and the release's pods.
  egress: []

# These need the Prometheus Operator.
monitoring:
  serviceMonitor: false
  prometheusRule: false
  # What your Prometheus selects them by.
  labels: {}
