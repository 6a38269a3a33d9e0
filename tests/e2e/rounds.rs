//! A run ends when another round cannot help.
