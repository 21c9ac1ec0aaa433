"""Other implementations that the benchmarks compare dpjax with."""
