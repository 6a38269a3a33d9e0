# The server's image, by a tag that never moves or by digest. Each run's pod takes its worker from it too. Required.
image: ""
# The image in which runs work. By default, the server's.
runImage: ""

# Every caller needs a login or an API key. Without it, the only way in is `kubectl port-forward`.
# A volume that has been served with it is never served without.
hosted: true
# The origin that clients use through your Ingress or proxy, as in https://zeroshot.example.com.
publicOrigin: ""

maxRuns: 8
# The processors and memory that a run's pod requests and is limited to, as in `medium: 2/6GiB`.
# The defaults are small: 2/4GiB, medium: 4/8GiB and large: 8/16GiB.
sizes: {}

# The volume for checkpoints and keys, and without a database for the history. It stays after `helm uninstall`.
storage:
  size: 50Gi
  # By default, the cluster's.
  className: ""

# A Secret whose key holds a PostgreSQL URL for the history. By default, that is in SQLite on the volume.
# Setting it later takes a move: see docs/kubernetes.md.
database:
  secret: ""
  key: url

# PEM certificates that Git, hooks and agents trust beside the system's: --set-file caFile=ca.pem
caFile: ""
# A Secret whose keys become files in /etc/zeroshot-secrets, as for ZEROSHOT_TARGET_SECRET_KEY_FILE.
secretFiles: ""
# More of the server's environment, in a container's form. Each flag of `serve` has a variable.
env: []
# Serves /metrics on port 9090, with no credential.
metrics: false

# For the server's pod alone.
resources:
  requests: {cpu: 250m, memory: 512Mi}
imagePullSecrets: []
nodeSelector: {}
tolerations: []
# The server takes up to 10 seconds to stop, after any ZEROSHOT_TARGET_DRAIN.
terminationGracePeriodSeconds: 30

runs:
  # The chart makes it, and `helm uninstall` deletes it with any live run. By default, RELEASE-runs.
  namespace: ""
  # Setup hooks are root in their pod, which `restricted` forbids.
  podSecurity: baseline
  # A PodTemplateSpec on which each run's pod is built. The run's container is called `run`.
  podTemplate:
    spec:
      # runtimeClassName: gvisor
      # nodeSelector: {pool: agents}
      # imagePullSecrets: [{name: registry}]    # a Secret in the runs' namespace
      containers:
        - name: run
          # A node that runs out of disk evicts, with no time to save, those that are furthest above their request.
          resources: {requests: {ephemeral-storage: 10Gi}}

# These do nothing unless the cluster's network plugin enforces NetworkPolicies.
networkPolicy:
  enabled: true
  # Runs reach the server's link, port 53 for DNS, and every IPv4 address outside these ranges.
  # Clouds serve a node's credentials in the last two.
  # Add those of your nodes, pods and Kubernetes API, if they are public.
  closedRanges: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, 169.254.0.0/16, 168.63.129.16/32]
  # More egress rules for runs, as for a Git host or a proxy in those ranges.
  runsMayReach: []
  #   - to: [{ipBlock: {cidr: 10.1.2.3/32}}]
  #     ports: [{port: 443}]
  # The API and the metrics take calls from pods in every namespace but the runs', and from these further peers.
  apiCallers: []
  #   - ipBlock: {cidr: 10.0.8.0/24}    # a load balancer
