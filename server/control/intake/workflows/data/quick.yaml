# One agent and the checks. Only a change to a critical path is reviewed.

needs_reviews: {use: is_critical}
needs_security_review: always
