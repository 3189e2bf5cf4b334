"""Each public function here is one row of `make bench`."""
