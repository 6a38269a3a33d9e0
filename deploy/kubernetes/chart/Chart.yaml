apiVersion: v2
name: zeroshot-target
description: A target for the zeroshot client, which gives each run a pod of its own
# The chart's own. The server's is that of the value `image`.
version: 0.1.0
kubeVersion: ">=1.27.0-0"
