"""Every use of another library's private internals. Each has a test in ``tests/_compat``."""
