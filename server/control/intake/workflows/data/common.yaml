# The pieces that all workflows share. `{use: NAME}` stands for the piece of that name in the workflow's file, or else
# in delivery.yaml, or else here. outline.rs describes the kinds of node.

root:
  kind: seq
  name: run
  children:
    - use: opening
    - use: change

# What happens before the work, when the reviewers run, and when the security reviewer joins them.
opening: []
needs_reviews: always
needs_security_review: {use: is_critical}

is_critical: {signal: [critical_paths, change, critical]}

plan:
  kind: seq
  name: planning
  children:
    - {kind: step, name: plan, prompts: [plan, sources], reads: [task], writes: [plan]}
    - {kind: if, name: after_plan, when: {error: plan}, then: {kind: fail, reason: plan_failed}}

# A step, so that its failing test stays. The checks do not hold it back, since another step follows.
reproduce:
  kind: seq
  name: reproducing
  children:
    - {kind: step, name: reproduce, prompts: [reproduce, sources], reads: [task], writes: [reproduction]}
    - {kind: if, name: after_reproduce, when: {error: reproduce}, then: {kind: fail, reason: reproduce_failed}}

# A red check on the forge, a conflict or a person's feedback leads to the next round.
change:
  - kind: loop
    name: deliveries
    rounds: 6
    children:
      - use: revisions
      - kind: choice
        name: after_revisions
        branches:
          - {when: {use: is_accepted}, then: {use: deliver}}
        otherwise: {use: rejected}
  - {kind: fail, reason: repairs_exhausted}

is_accepted: {group: [revisions, terminated, converged]}
rejected: {kind: fail, reason: change_rejected}
done: {kind: succeed, name: done, reads: [title, description]}

deliver:
  kind: delivery
  name: deliver
  worker: {use: delivery_worker}
  reads: [title, description]
  message_to: feedback
  then:
    kind: choice
    name: after_deliver
    branches:
      - {when: {error: deliver}, then: {kind: fail, reason: delivery_failed}}
      - {when: {signal: [deliver, delivery, {use: delivered}]}, then: {use: done}}

revisions:
  kind: loop
  name: revisions
  rounds: 4
  until: {signal: [tally, reviews, clear]}
  children:
    - kind: step
      name: work
      prompts: [work, sources]
      reads: [task, plan, reproduction, findings, feedback]
      writes: [title, description]
    - kind: choice
      name: after_work
      branches:
        - {when: {error: work}, then: {kind: fail, reason: work_failed}}
      otherwise: {use: judge}

# The server runs the project's checks before `critical_paths`, and answers that node and `tally` itself.
judge:
  kind: seq
  name: judging
  children:
    - kind: verifier
      name: critical_paths
      worker: builtin.request.critical@1
      prompts: [served]
      writes: [base]
      signals: {change: [critical, ordinary]}
    - {kind: if, name: if_reviews, when: {use: needs_reviews}, then: {use: reviews}}
    - kind: verifier
      name: tally
      worker: builtin.request.tally@1
      prompts: [served]
      writes: [findings]
      signals: {reviews: [clear, rejected]}

# No guard reads the reviewers' errors: client 10.19 would refuse a graph with so many outcomes. `tally` ends the run
# if one has not answered.
reviews:
  kind: par
  name: reviewers
  children:
    - {kind: review, name: acceptance_review, prompts: [acceptance, review, sources], reads: {use: evidence}}
    - {kind: review, name: code_review, prompts: [code, review, sources], reads: {use: evidence}}
    - kind: if
      name: if_security_review
      when: {use: needs_security_review}
      then: {kind: review, name: security_review, prompts: [security, review, sources], reads: {use: evidence}}

evidence: [task, base, description, reproduction, findings, feedback]
