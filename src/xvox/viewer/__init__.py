"""The view that ``da.vox.render`` returns, and the viewer that shows it in a browser."""
