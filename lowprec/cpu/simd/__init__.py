"""The compiled backend: C++ text, built on first use for this processor's vector instructions."""
