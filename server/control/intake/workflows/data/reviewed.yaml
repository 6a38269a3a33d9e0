# Two reviewers judge every change, and a third one a change to a critical path.

needs_reviews: always
