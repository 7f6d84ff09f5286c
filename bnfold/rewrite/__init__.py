"""The rewriter: passes that plan patches on a read-only graph, and the manager that applies them."""
