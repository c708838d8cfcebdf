"""From a graph to what a backend runs. Everything here is a pure function."""
