//! The official Python SDK as a client.
