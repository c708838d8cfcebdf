"""The benchmarks behind `scripts/bench`. They use the public interface, with each peer in the same run."""
