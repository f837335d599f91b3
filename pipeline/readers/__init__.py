"""From the sources that a manifest names to samples: locations, containers, formats and catalogs."""
