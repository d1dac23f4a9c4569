"""Record types, one a module: each says how an input record becomes a document."""
