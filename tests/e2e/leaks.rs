//! Nothing that holds one of a run's secrets is pushed or posted.
