"""Check one site. `comparison.check_site` is the entry point, and the only function that can pass a site."""
