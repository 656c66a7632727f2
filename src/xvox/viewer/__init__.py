"""The view that ``da.vox.render`` returns, and its notebook widget and desktop window."""
