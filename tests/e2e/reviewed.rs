//! Delivery pushes the tree that the reviewers saw, and the patch agrees with it.
