"""The verbs as a compiler sees them: one module for each framework that traces Python."""
