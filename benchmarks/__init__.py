"""Side-by-side measurements on real servers. docs/performance.md has the method and the figures."""
