"""Shows corpora and batches to people: in a terminal, a notebook or a page."""
