# The pieces of each delivery mode.

none:
  change:
    - use: revisions
    - kind: choice
      name: after_revisions
      branches:
        - {when: {use: is_accepted}, then: {use: done}}
      otherwise: {use: rejected}

push:
  delivery_worker: builtin.git-delivery.push@1
  delivered: pushed

pr:
  delivery_worker: builtin.git-delivery.pr@2
  delivered: ready

merge:
  delivery_worker: builtin.git-delivery.merge@3
  delivered: merged
