//! A workspace and its user behave as a clone on a developer's machine would.
