"""Training examples: random crops with synthetic defects and drift."""
