//! What is withheld from every output, and how.
