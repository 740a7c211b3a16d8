"""headrace beside its peers. Run `benchmarks`, `benchmarks.host` or `benchmarks.overheads`."""
