"""lowprec's operations as a JAX primitive, with its gradient, batching and sharding."""
