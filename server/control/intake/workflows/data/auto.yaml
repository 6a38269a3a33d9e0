# The conductor picks one of the other workflows. Without an answer no signal holds, which leaves `reviewed`.

opening:
  - kind: verifier
    name: conductor
    worker: workflow.conductor@1
    prompts: [conductor]
    reads: [task]
    signals: {workflow: [careful, debug, quick, reviewed]}
    timeout_ms: 180000
  - kind: choice
    name: route
    branches:
      # Later clients end a run on an error that no guard reads.
      - {when: {error: conductor}, then: {kind: skip, name: in_doubt}}
      - {when: {signal: [conductor, workflow, careful]}, then: {use: plan}}
      - {when: {signal: [conductor, workflow, debug]}, then: {use: reproduce}}

needs_reviews:
  any:
    - use: is_critical
    - not: {signal: [conductor, workflow, quick]}

needs_security_review:
  any:
    - use: is_critical
    - signal: [conductor, workflow, careful]
