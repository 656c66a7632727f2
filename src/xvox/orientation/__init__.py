"""The RFC-4 vocabulary, its rules, and the report on them."""
