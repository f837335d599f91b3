"""Looking at a built dataset: one pair, a query, its validity, and a report."""
