"""Real servers for the tests, the benchmarks and the drill. Never the stack of `make up`."""
