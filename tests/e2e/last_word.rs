//! Which of an agent's answers counts, and what a repository's own agent settings may do.
