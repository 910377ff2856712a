"""What a `QuantizedArray` is made of, and the work behind its methods, on bare fields."""
