# A plan comes first, and all three reviewers judge every change.

opening: {use: plan}
needs_security_review: always
