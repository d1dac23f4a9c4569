"""From spans to batches: plans, positions, filling and the loader."""
